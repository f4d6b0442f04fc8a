// Short runs of fp32 values to codes.
#pragma once

#include <array>

#include "ottava/dither.h"
#include "ottava/format.h"

namespace ottava::cpu {

inline constexpr int64_t kLongestEncodedRun = 256;

/// codes[i] = encode<F>(values[i], multipliers[i]), for up to kLongestEncodedRun elements.
template <class F>
OTTAVA_INLINE void encode_run(const float* __restrict values, const float* __restrict multipliers,
                              uint8_t* __restrict codes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) codes[i] = encode<F>(values[i], multipliers[i]);
}

/// The same for a weight, whose run starts in column `first` of a line of thresholds.
template <class F>
OTTAVA_INLINE void encode_run(const float* __restrict values, const float* __restrict multipliers,
                              Dither::Line line, uint32_t first, uint8_t* __restrict codes,
                              int count) {
  for (int i = 0; i < count; ++i) {
    codes[i] = encode<F>(values[i], multipliers[i], line.lift(first + i));
  }
}

/// HiF8 takes many operations to encode. But its ties go away from zero, so the sign, the exponent
/// and four bits of mantissa decide a code, and those make a short key to a table.
struct HiF8Table {
  static constexpr int kDroppedBits = 23 - 4;
  static constexpr uint32_t kLowest = power_of_two_bits(-24);  // all of this binade gives zero
  static constexpr uint32_t kLargestKey = (power_of_two_bits(15) - kLowest) >> kDroppedBits;
  static constexpr uint32_t kInfinityKey = kLargestKey + 1;
  static constexpr uint32_t kNanKey = kLargestKey + 2;
  static constexpr uint32_t kNegative = 1 << 10;

  OTTAVA_INLINE static uint32_t key(float value, float multiplier) {
    return key_of(bits_of(value), bits_of(float_of(magnitude_bits(value)) * multiplier));
  }

  /// From the bits of a value, and those of its scaled magnitude.
  OTTAVA_INLINE static uint32_t key_of(uint32_t bits, uint32_t scaled) {
    const uint32_t magnitude = bits & ~kSignBit;
    const uint32_t finite =
        smaller((larger(scaled, kLowest) - kLowest) >> kDroppedBits, kLargestKey);
    const uint32_t other = smaller(magnitude - kInfinityBits + kInfinityKey, kNanKey);
    return (magnitude < kInfinityBits ? finite : other) | ((bits >> 21) & kNegative);
  }

  static void look_up(const uint16_t* keys, uint8_t* codes, int64_t count);
};

template <>
OTTAVA_INLINE void encode_run<HiF8>(const float* __restrict values,
                                    const float* __restrict multipliers, uint8_t* __restrict codes,
                                    int64_t count) {
  alignas(64) std::array<uint16_t, kLongestEncodedRun> keys;
  for (int64_t i = 0; i < count; ++i) keys[i] = HiF8Table::key(values[i], multipliers[i]);
  HiF8Table::look_up(keys.data(), codes, count);
}

template <>
OTTAVA_INLINE void encode_run<HiF8>(const float* __restrict values,
                                    const float* __restrict multipliers, Dither::Line line,
                                    uint32_t first, uint8_t* __restrict codes, int count) {
  alignas(64) std::array<uint16_t, kLongestEncodedRun> keys;
  for (int i = 0; i < count; ++i) {
    const uint32_t bits = bits_of(values[i]);
    const float rounded =
        HiF8::round_down(capped_magnitude(values[i] * multipliers[i], HiF8::kLargest),
                         lift_of_magnitude<HiF8>(line.lift(first + i), bits));
    keys[i] = HiF8Table::key_of(bits, bits_of(rounded));
  }
  HiF8Table::look_up(keys.data(), codes, count);
}

}  // namespace ottava::cpu
