// Element types of dense matrices, and their conversions to and from fp32.
#pragma once

#include <cstddef>

#include "ottava/formats/minifloat.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ottava {

enum class DType : uint8_t { kF32, kBF16, kF16, kE8M0, kByte };

struct BF16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

/// A power of two stored as its biased exponent; 0xFF is NaN.
struct E8M0 {
  uint8_t bits;
};

OTTAVA_INLINE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kF32) return 4;
  return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 1;
}

/// Calls `function` with a value of float, BF16 or F16; `dtype` must be one of them.
template <class Function>
decltype(auto) with_float_type(DType dtype, Function&& function) {
  if (dtype == DType::kBF16) return function(BF16{});
  if (dtype == DType::kF16) return function(F16{});
  return function(float{});
}

OTTAVA_INLINE float to_float(float value) { return value; }

OTTAVA_INLINE float to_float(BF16 value) { return float_of(uint32_t{value.bits} << 16); }

OTTAVA_INLINE float to_float(F16 value) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t body = value.bits & 0x7FFFU;
  const uint32_t finite = bits_of(MiniFloat<5, 10>::decode_magnitude(body));
  const uint32_t magnitude = body >= 0x7C00 ? (body << 13) | kInfinityBits : finite;
  return float_of(magnitude | ((uint32_t{value.bits} << 16) & kSignBit));
#endif
}

OTTAVA_INLINE float to_float(E8M0 value) {
  constexpr uint32_t kLowest = 0x00400000U;  // 2^-127
  return float_of(value.bits == 0xFF ? kNanBits : larger(uint32_t{value.bits} << 23, kLowest));
}

/// Rounds to nearest, ties to even; overflow gives infinity. E8M0 takes powers of two only.
template <class T>
OTTAVA_INLINE T from_float(float value);

template <>
OTTAVA_INLINE float from_float<float>(float value) {
  return value;
}

template <>
OTTAVA_INLINE BF16 from_float<BF16>(float value) {
#if defined(__CUDA_ARCH__)
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(magnitude_bits(value) > kInfinityBits ? 0x7FFF : rounded)};
#endif
}

template <>
OTTAVA_INLINE F16 from_float<F16>(float value) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t magnitude = magnitude_bits(value);
  const float bounded = float_of(smaller(magnitude, power_of_two_bits(16)));
  const uint32_t rounded =
      MiniFloat<5, 10>::encode_magnitude(bounded) | ((bits_of(value) >> 16) & 0x8000);
  return {static_cast<uint16_t>(magnitude > kInfinityBits ? 0x7FFF : rounded)};
#endif
}

template <>
OTTAVA_INLINE E8M0 from_float<E8M0>(float value) {
  return {static_cast<uint8_t>(bits_of(value) >> 23)};
}

}  // namespace ottava
