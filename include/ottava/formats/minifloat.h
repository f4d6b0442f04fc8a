// The magnitudes of a small IEEE-style float. Branch-free, with no subnormal arithmetic on a CPU.
#pragma once

#include "ottava/bits.h"

namespace ottava {

template <int ExponentBits, int MantissaBits>
struct MiniFloat {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kMinExponent = 2 - (1 << (ExponentBits - 1));
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr float kSmallest = 1.0F / (1LL << (MantissaBits - kMinExponent));

  /// The code nearest to a magnitude within range, ties to even.
  OTTAVA_INLINE static uint32_t encode_magnitude(float magnitude) {
    const uint32_t binade =
        larger(bits_of(magnitude) & kInfinityBits, power_of_two_bits(kMinExponent));
    // The last bit of `anchor` is worth one step of this binade, so the adder does the rounding.
    const uint32_t anchor = binade + (kDroppedBits << 23);
    const uint32_t steps = bits_of(magnitude + float_of(anchor)) - anchor;
    return steps + ((binade - power_of_two_bits(kMinExponent)) >> kDroppedBits);
  }

  /// The code at or under a magnitude within range, once that is raised by `lift` / 2^32 of a gap.
  OTTAVA_INLINE static uint32_t encode_magnitude(float magnitude, uint32_t lift) {
    return (position_of(magnitude) + (lift >> (32 - kDroppedBits))) >> kDroppedBits;
  }

  /// The value of a finite code without its sign.
  OTTAVA_INLINE static float decode_magnitude(uint32_t code) {
    const float normal = float_of((code << kDroppedBits) + power_of_two_bits(kMinExponent - 1));
    const float subnormal = static_cast<float>(static_cast<int32_t>(code)) *
                            float_of(power_of_two_bits(kMinExponent - MantissaBits));
    return code < (1U << MantissaBits) ? subnormal : normal;
  }

  /// Where a magnitude within range lies among the codes: its code, rounded down, and then
  /// kDroppedBits bits of the way to the next.
  OTTAVA_INLINE static uint32_t position_of(float magnitude) {
#if defined(OTTAVA_FAST_SUBNORMALS)
    return bits_of(magnitude * float_of(power_of_two_bits(-126 - kMinExponent)));
#else
    // Doubles a normal value, and lifts a subnormal one into the binade that this frees.
    constexpr uint32_t kLowest = power_of_two_bits(kMinExponent);
    return bits_of(magnitude + float_of(larger(bits_of(magnitude), uint32_t{kLowest}))) - kLowest;
#endif
  }

  OTTAVA_INLINE static float magnitude_at(uint32_t position) {
#if defined(OTTAVA_FAST_SUBNORMALS)
    return float_of(position) * float_of(power_of_two_bits(126 + kMinExponent));
#else
    const float lifted = float_of(position + power_of_two_bits(kMinExponent));
    return smaller(0.5F * lifted, lifted - float_of(power_of_two_bits(kMinExponent)));
#endif
  }
};

}  // namespace ottava
