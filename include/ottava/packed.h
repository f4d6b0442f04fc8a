// A packed weight: each element is its FP8 code and a signed byte of remainder.
//
// The remainder counts 256ths of the gap between two codes, so E4M3 keeps 12 significant bits in
// bf16's two bytes. The code is always the one that a cast of the full value would give, under a
// power-of-two scale, so the codes are a product's operand as they are. Codes, remainders and
// scales are all functions of the values: a round trip through fp32 restores every bit.
#pragma once

#include <type_traits>

#include "ottava/quantized.h"

namespace ottava {

struct PackedPair {
  uint32_t code;
  int32_t remainder;
};

/// Elements under a scale of one. `noise` is uniform over 32 bits for stochastic rounding, and 2^31
/// for rounding to nearest; it never changes a value that the codec holds.
template <class F>
class PackedCodec {
 public:
  /// Where ties go to even, an even code wins both of its own, which makes 257 values. It does
  /// without the one at this remainder, whose byte stands for the tie above.
  static constexpr uint32_t kHole = 127;

  /// The bits of |value| as it is stored if it is the largest of its block; zero if not finite.
  /// An amax from before rounding could give a scale that the stored values would not.
  OTTAVA_INLINE static uint32_t rounded_magnitude(float value, uint32_t noise) {
    return round(finite_magnitude(value), dropped_bits(bits_of(F::kValueTarget)), noise);
  }

  /// The scale of a block, from its largest rounded_magnitude.
  OTTAVA_INLINE static float scale(uint32_t amax) {
    return Scaling{ScaleRule::kPow2, F::kValueTarget}.scale(float_of(amax));
  }

  /// Of value * multiplier. NaN and infinity take their own codes, and spoil no other element.
  OTTAVA_INLINE static PackedPair encode(float value, float multiplier, uint32_t noise) {
    const uint32_t sign = (bits_of(value) >> 24) & 0x80;
    const uint32_t special = F::non_finite_code(magnitude_bits(value));
    if constexpr (kTapered) {
      const uint32_t scaled = bits_of(
          capped_magnitude(float_of(finite_magnitude(value)) * multiplier, F::kValueTarget));
      // In the lowest binade, the steps under it are steps of fp32's bit pattern too.
      const float lift = float_of(scaled < kLowestBinade ? kLowestBinade : 0);
      const uint32_t lifted = bits_of(float_of(scaled) + lift);
      const uint32_t dropped = dropped_bits(lifted);
      const uint32_t rounded = round(lifted, dropped, noise);
      const int32_t remainder = static_cast<int32_t>(rounded >> dropped << 24) >> 24;
      const uint32_t code = F::with_sign(
          is_finite(value) ? F::encode_magnitude(float_of(rounded) - lift) : special, sign);
      // Zero has no sign, so the remainder carries it.
      return {code, code == 0 && sign != 0 ? -remainder : remainder};
    } else {
      const uint32_t noisy = noisy_position(value, multiplier, noise);
      const uint32_t steps = is_finite(value) ? noisy >> kDropped : special << 8;
      return {F::with_sign((steps + 128) >> 8, sign), static_cast<int8_t>(steps)};
    }
  }

  /// F::position_of a finite value with the noise added. Its leading bits are the stored steps.
  OTTAVA_INLINE static uint32_t noisy_position(float value, float multiplier, uint32_t noise) {
    const float top = smaller(kLargestFinite * multiplier, float{F::kValueTarget});
    const uint32_t position = F::position_of(capped_magnitude(value * multiplier, top));
    const uint32_t fraction = noise >> (32 - kDropped);
    uint32_t noisy = position + fraction;
    // Beside the hole, a step is twice as wide.
    if (has_bits(position, 0x1FE << kDropped, (kHole - 1) << kDropped)) {
      noisy = (noisy + fraction) & ~(1U << kDropped);
    }
    const bool tied = has_bits(noisy, 0x1FF << kDropped, (kHole + 1) << kDropped);
    return tied ? noisy - (1U << kDropped) : noisy;
  }

  OTTAVA_INLINE static float decode(PackedPair pair) {
    if constexpr (kTapered) {
      const float coarse = F::decode(pair.code);
      const uint32_t magnitude = magnitude_bits(coarse);
      // Under a power of two, the gap is that of the binade below.
      const uint32_t inside = larger(magnitude, kLowestBinade + 1) - (pair.remainder < 0 ? 1 : 0);
      const float step = float_of((inside & kInfinityBits) - ((23 - dropped_bits(inside)) << 23));
      const float fine = float_of(magnitude) + static_cast<float>(pair.remainder) * step;
      return float_of(bits_of(fine) ^ (bits_of(coarse) & kSignBit));
    } else {
      // Code and remainder add up to the code of a float with eight more bits of mantissa.
      const uint32_t body = pair.code & 0x7F;
      const uint32_t steps = (body << 8) + pair.remainder;
      const uint32_t untied = steps + (has_bits(steps, 0x1FF, kHole) ? 1 : 0);
      const uint32_t infinity = F::non_finite_code(kInfinityBits);
      const uint32_t special = body == infinity ? bits_of(F::decode(infinity)) : kNanBits;
      const uint32_t magnitude =
          body < infinity ? bits_of(F::magnitude_at(untied << kDropped)) : special;
      return float_of(magnitude | ((pair.code << 24) & kSignBit));
    }
  }

 private:
  static constexpr bool kTapered = std::is_same_v<F, HiF8>;
  static constexpr uint32_t kLowestBinade = power_of_two_bits(-22);  // of the tapered format
  /// The largest magnitude that cannot round up to infinity.
  static constexpr float kLargestFinite = 0x1.FFCp127F;
  /// How many of fp32's mantissa bits lie under the remainder, unless the format is tapered.
  static constexpr uint32_t kDropped = [] {
    if constexpr (kTapered) {
      return 0;
    } else {
      return F::kDroppedBits - 8;
    }
  }();

  OTTAVA_INLINE static uint32_t finite_magnitude(float value) {
    return is_finite(value) ? bits_of(capped_magnitude(value, kLargestFinite)) : 0;
  }

  /// kDropped in any format, at this magnitude.
  OTTAVA_INLINE static uint32_t dropped_bits(uint32_t magnitude) {
    if constexpr (kTapered) {
      const int32_t exponent = static_cast<int32_t>(magnitude >> 23) - 127;
      return F::dropped_bits(larger(exponent, -exponent)) - 8;
    } else {
      return kDropped;
    }
  }

  OTTAVA_INLINE static uint32_t round(uint32_t magnitude, uint32_t dropped, uint32_t noise) {
    return (magnitude + (noise >> (32 - dropped))) >> dropped << dropped;
  }
};

/// Owns nothing. All-zero memory is a weight of zeros.
struct Packed {
  Quantized operand;             ///< in the operand layout; its scales are powers of two
  uint8_t* remainder = nullptr;  ///< row-major without padding; null stands for zeros

  [[nodiscard]] OTTAVA_INLINE int64_t count() const {
    return operand.codes.rows * operand.codes.cols;
  }
};

}  // namespace ottava
