// Codes from the conversion instructions of sm_89 and later, equal to `encode`'s bit for bit.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "cuda/common/vec.h"
#include "ottava/dither.h"
#include "ottava/format.h"

namespace ottava::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
template <class F>
inline constexpr bool kHasInstruction = false;
#else
template <class F>
inline constexpr bool kHasInstruction = std::is_same_v<F, E4M3> || std::is_same_v<F, E5M2>;
#endif

/// CUDA's name for a format. There is no overload for a format without an instruction.
OTTAVA_DEVICE constexpr __nv_fp8_interpretation_t interpretation_of(E4M3 /*format*/) {
  return __NV_E4M3;
}
OTTAVA_DEVICE constexpr __nv_fp8_interpretation_t interpretation_of(E5M2 /*format*/) {
  return __NV_E5M2;
}

/// The codes of two scaled values, the first in the low byte. Infinity saturates, which is right
/// only for a product that overflowed: see restore_non_finite.
template <class F>
OTTAVA_DEVICE uint32_t saturating_pair(float first, float second) {
  if constexpr (kHasInstruction<F>) {
    return __nv_cvt_float2_to_fp8x2(float2{first, second}, __NV_SATFINITE, interpretation_of(F{}));
  } else {
    const auto code = [](float value) {
      const float magnitude = float_of(smaller(magnitude_bits(value), bits_of(F::kLargest)));
      return F::with_sign(F::encode_magnitude(magnitude), (bits_of(value) >> 24) & 0x80);
    };
    return code(first) | code(second) << 8;
  }
}

/// The codes of values that are already scaled. Right for those that were finite before.
template <class F, int N>
OTTAVA_DEVICE Vec<uint8_t, N> saturating_codes(const float (&scaled)[N]) {
  Vec<uint8_t, N> codes;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    codes.words[i / 4] = __byte_perm(saturating_pair<F>(scaled[i], scaled[i + 1]),
                                     saturating_pair<F>(scaled[i + 2], scaled[i + 3]), 0x5410);
  }
  return codes;
}

/// The same for a weight, whose values start in column `first` of a line of thresholds.
template <class F, int N>
OTTAVA_DEVICE Vec<uint8_t, N> dithered_codes(const float (&scaled)[N], Dither::Line line,
                                             uint32_t first) {
  Vec<uint8_t, N> codes{};
#pragma unroll
  for (int i = 0; i < N; ++i) codes.fill(i, dithered_code<F>(scaled[i], line.lift(first + i)));
  return codes;
}

/// Whether CodeTable can encode this format. Others take saturating_codes' arithmetic.
template <class F>
inline constexpr bool kFitsCodeTable = F::kMantissaBits <= 3;

/// saturating_codes by look-up in shared memory, which without an instruction is the faster way.
/// With at most three mantissa bits, a code depends on a value's sign, its exponent, its first four
/// mantissa bits, and whether any later bit is set. A barrier goes between `fill` and `codes`.
template <class F>
class CodeTable {
 public:
  /// All threads of the block call this.
  OTTAVA_DEVICE void fill() {
#pragma unroll 1
    for (uint32_t entry = threadIdx.x; entry < kEntries; entry += blockDim.x) {
      const uint32_t code =
          encode<F>(float_of(kLowest + (entry / 2 << kIgnored) + entry % 2), 1.0F);
      entries_[entry] = code;
      entries_[kEntries + entry] = F::with_sign(code, 0x80);
    }
  }

  template <int N>
  [[nodiscard]] OTTAVA_DEVICE Vec<uint8_t, N> codes(const float (&scaled)[N]) const {
    static_assert(kFitsCodeTable<F>, "an entry is chosen by only four bits of mantissa");
    Vec<uint8_t, N> result{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t bits =
          smaller(larger(magnitude_bits(scaled[i]), uint32_t{kLowest}), bits_of(F::kLargest));
      // The leading bits rounded down plus the same rounded up: odd just if a later bit is set.
      const uint32_t entry = (bits >> kIgnored) + ((bits + (1U << kIgnored) - 1) >> kIgnored) -
                             2 * (kLowest >> kIgnored);
      result.fill(i, entries_[(bits_of(scaled[i]) >> 31) * kEntries + entry]);
    }
    return result;
  }

 private:
  static constexpr int kIgnored = 23 - 4;
  static constexpr uint32_t kLowest = power_of_two_bits(-24);  // zero in every format
  static constexpr uint32_t kEntries = 2 * ((power_of_two_bits(16) - kLowest) >> kIgnored);
  static_assert(F::kLargest < 65536.0F, "the table ends at 2^16");

  uint8_t entries_[2 * kEntries];
};

template <class F>
OTTAVA_DEVICE uint8_t non_finite_code(float value) {
  return F::with_sign(F::non_finite_code(magnitude_bits(value)), (bits_of(value) >> 24) & 0x80);
}

/// Gives NaN and infinity among the unscaled `values` their own codes.
template <class F, int N>
OTTAVA_DEVICE void restore_non_finite(const float (&values)[N], Vec<uint8_t, N>& codes) {
  Vec<uint8_t, N> restored{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    restored.fill(i, is_finite(values[i]) ? codes.raw(i) : non_finite_code<F>(values[i]));
  }
  codes = restored;
}

/// encode<F>(value, multiplier) for each value.
template <class F, int N>
OTTAVA_DEVICE Vec<uint8_t, N> encode_vec(const float (&values)[N], float multiplier) {
  float scaled[N];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scaled[i] = values[i] * multiplier;
    largest = larger(largest, magnitude_bits(values[i]));
  }
  Vec<uint8_t, N> codes = saturating_codes<F>(scaled);
  if (largest >= kInfinityBits) restore_non_finite<F>(values, codes);
  return codes;
}

/// F::decode for each code, but for the sign and payload of a NaN.
template <class F, int N>
OTTAVA_DEVICE void decode_vec(const Vec<uint8_t, N>& codes, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    if constexpr (kHasInstruction<F>) {
      const auto pair = static_cast<__nv_fp8x2_storage_t>(codes.words[i / 4] >> (i % 4 * 8));
      const __half2_raw decoded = __nv_cvt_fp8x2_to_halfraw2(pair, interpretation_of(F{}));
      values[i] = to_float(F16{decoded.x});
      values[i + 1] = to_float(F16{decoded.y});
    } else {
      values[i] = F::decode(codes.raw(i));
      values[i + 1] = F::decode(codes.raw(i + 1));
    }
  }
}

}  // namespace ottava::cuda
