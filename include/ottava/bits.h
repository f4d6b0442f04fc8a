// Bit-level access to fp32, for code that runs on both the host and the GPU.
#pragma once

#include <bit>
#include <cstdint>

#if defined(__CUDACC__)
#define OTTAVA_INLINE __host__ __device__ __forceinline__
#else
#define OTTAVA_INLINE __attribute__((always_inline)) inline
#endif

// A GPU computes with subnormals at full speed; many CPUs take a hundred times as long.
#if defined(__CUDA_ARCH__)
#define OTTAVA_FAST_SUBNORMALS
#endif

namespace ottava {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;
inline constexpr uint32_t kMantissaMask = 0x007FFFFFU;

OTTAVA_INLINE uint32_t bits_of(float value) {
#if defined(__CUDA_ARCH__)
  return __float_as_uint(value);
#else
  return std::bit_cast<uint32_t>(value);
#endif
}

OTTAVA_INLINE float float_of(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

OTTAVA_INLINE uint32_t bit_width(uint32_t value) {
#if defined(__CUDA_ARCH__)
  return 32 - __clz(static_cast<int>(value));
#else
  return std::bit_width(value);
#endif
}

/// Hides a value from a GPU's compiler, which would turn a multiplication by it into a shift.
/// Shifts, selects and logic share a unit of half the speed, and multiplications have their own.
OTTAVA_INLINE uint32_t opaque(uint32_t value) {
#if defined(__CUDA_ARCH__)
  asm("" : "+r"(value));
#endif
  return value;
}

/// The bits of 2^exponent, for a normal result.
OTTAVA_INLINE constexpr uint32_t power_of_two_bits(int exponent) {
  return static_cast<uint32_t>(exponent + 127) << 23;
}

/// The bits of |value|. As integers they order like magnitudes, with infinity and NaN on top,
/// so an integer maximum keeps the non-finite values that fmaxf would lose.
OTTAVA_INLINE uint32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }

OTTAVA_INLINE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

/// |value|, or `top` if that is smaller or the value is NaN.
OTTAVA_INLINE float capped_magnitude(float value, float top) {
#if defined(__CUDA_ARCH__)
  return fminf(fabsf(value), top);
#else
  return float_of(magnitude_bits(value) < bits_of(top) ? magnitude_bits(value) : bits_of(top));
#endif
}

template <class T>
OTTAVA_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OTTAVA_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

OTTAVA_INLINE constexpr int64_t ceil_div(int64_t size, int64_t step) {
  return (size + step - 1) / step;
}

OTTAVA_INLINE constexpr int64_t round_up(int64_t size, int64_t step) {
  return ceil_div(size, step) * step;
}

}  // namespace ottava
