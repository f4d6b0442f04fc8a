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
    const uint32_t scaled =
        smaller(bits_of(float_of(finite_magnitude(value)) * multiplier), bits_of(F::kValueTarget));
    // In the lowest binade, the steps under it are steps of fp32's bit pattern too.
    const float lift = float_of(scaled < kLowestBinade ? kLowestBinade : 0);
    const uint32_t lifted = bits_of(float_of(scaled) + lift);
    const uint32_t dropped = dropped_bits(lifted);
    const bool in_hole = kTiesToEven && ((lifted >> dropped) & 0x1FE) == kHole - 1;
    const uint32_t rounded = round(lifted, dropped + (in_hole ? 1 : 0), noise);

    const uint32_t steps = rounded >> dropped;
    const bool tie_below = kTiesToEven && (steps & 0x1FF) == kHole + 1;
    const int32_t remainder = tie_below ? kHole : static_cast<int32_t>(steps << 24) >> 24;
    const uint32_t sign = (bits_of(value) >> 24) & 0x80;
    const uint32_t code =
        F::with_sign(is_finite(value) ? F::encode_magnitude(float_of(rounded) - lift)
                                      : F::non_finite_code(magnitude_bits(value)),
                     sign);
    // Where zero has no sign, the remainder carries it.
    return {code, code == 0 && sign != 0 ? -remainder : remainder};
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
      using Fine = MiniFloat<7 - F::kMantissaBits, F::kMantissaBits + 8>;
      const uint32_t body = pair.code & 0x7F;
      const uint32_t steps = (body << 8) + pair.remainder;
      const uint32_t untied = steps + ((steps & 0x1FF) == kHole ? 1 : 0);
      const uint32_t infinity = F::non_finite_code(kInfinityBits);
      const uint32_t special = body == infinity ? bits_of(F::decode(infinity)) : kNanBits;
      const uint32_t magnitude =
          body < infinity ? bits_of(Fine::decode_magnitude(untied)) : special;
      return float_of(magnitude | ((pair.code << 24) & kSignBit));
    }
  }

 private:
  static constexpr bool kTapered = std::is_same_v<F, HiF8>;
  static constexpr bool kTiesToEven = !kTapered;
  /// An even code wins both its ties, which makes 257 values. It does without the one at this
  /// remainder, whose byte stands for the tie above.
  static constexpr int32_t kHole = 127;
  static constexpr uint32_t kLowestBinade = [] {
    if constexpr (kTapered) {
      return power_of_two_bits(-22);
    } else {
      return power_of_two_bits(F::kMinExponent);
    }
  }();

  /// Bounded so that it cannot round up to infinity.
  OTTAVA_INLINE static uint32_t finite_magnitude(float value) {
    return is_finite(value) ? smaller(magnitude_bits(value), 0x7F7FE000U) : 0;
  }

  /// How many of fp32's mantissa bits lie under the remainder, at this magnitude.
  OTTAVA_INLINE static uint32_t dropped_bits(uint32_t magnitude) {
    if constexpr (kTapered) {
      const int32_t exponent = static_cast<int32_t>(magnitude >> 23) - 127;
      return F::dropped_bits(larger(exponent, -exponent)) - 8;
    } else {
      return F::kDroppedBits - 8;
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
