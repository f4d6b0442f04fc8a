// One element of a packed weight (see ottava/packing.h) to and from its code and remainder.
//
// A value is a count of steps, 256 to each gap between two codes, and the remainder is that count's
// low byte. The code is the one that a cast of the value would give: the code above the value if
// the remainder and the element's lift (see Dither) reach 256, and else the code below.
#pragma once

#include "ottava/quantized.h"

namespace ottava {

/// A MiniFloat has as many mantissa bits at every exponent. Any other format is tapered, and must
/// describe its grid as HiF8 does, with `dropped_bits` and `kLowestBinade`.
template <class F>
inline constexpr bool kIsTapered = !requires {
  F::kDroppedBits;
};

struct PackedPair {
  uint32_t code;
  uint32_t remainder;
};

/// Codes elements under a scale of one. `noise` is uniform over 32 bits for stochastic rounding,
/// and 2^31 for rounding to nearest. It never changes a value that the codec holds exactly. `lift`
/// is the element's threshold from its Dither.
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

  /// Encodes value * multiplier. NaN and infinity take their own codes, and spoil no other element.
  OTTAVA_INLINE static PackedPair encode(float value, float multiplier, uint32_t noise,
                                         uint32_t lift) {
    const uint32_t sign = (bits_of(value) >> 24) & 0x80;
    const uint32_t special = F::non_finite_code(magnitude_bits(value));
    if constexpr (kTapered) {
      const uint32_t scaled = bits_of(
          capped_magnitude(float_of(finite_magnitude(value)) * multiplier, F::kValueTarget));
      // In the lowest binade, the steps under it are steps of fp32's bit pattern too.
      const float base = float_of(scaled < F::kLowestBinade ? F::kLowestBinade : 0);
      const uint32_t bits = bits_of(float_of(scaled) + base);
      const uint32_t dropped = dropped_bits(bits);
      const uint32_t rounded = round(bits, dropped, noise);
      const uint32_t steps = rounded >> dropped;
      const uint32_t lifted = steps + (lift_of_magnitude<F>(lift, bits_of(value)) >> 24);
      const uint32_t finite = F::encode_magnitude(float_of(lifted >> 8 << (dropped + 8)) - base);
      const uint32_t code = F::with_sign(is_finite(value) ? finite : special, sign);
      // Zero has no sign, so the remainder carries it.
      return {code, (code == 0 && sign != 0 ? 0 - steps : steps) & 0xFF};
    } else {
      const uint32_t noisy = noisy_position(value, multiplier, noise);
      const uint32_t steps = is_finite(value) ? noisy >> kDropped : special << 8;
      return {F::with_sign((steps + (lift >> 24)) >> 8, sign), steps & 0xFF};
    }
  }

  /// F::position_of a finite value with the noise added. Its leading bits are the stored steps.
  OTTAVA_INLINE static uint32_t noisy_position(float value, float multiplier, uint32_t noise) {
    const float top = smaller(kLargestFinite * multiplier, float{F::kValueTarget});
    return F::position_of(capped_magnitude(value * multiplier, top)) + (noise >> (32 - kDropped));
  }

  OTTAVA_INLINE static float decode(PackedPair pair, uint32_t lift) {
    const uint32_t raised = lift_of_magnitude<F>(lift, pair.code << 24) >> 24;
    const auto past_code = static_cast<int32_t>(((pair.remainder + raised) & 0xFF) - raised);
    if constexpr (kTapered) {
      const float coarse = F::decode(pair.code);
      const uint32_t magnitude = magnitude_bits(coarse);
      // Under a power of two, the gap is that of the binade below.
      const uint32_t inside = larger(magnitude, F::kLowestBinade + 1) - (past_code < 0 ? 1 : 0);
      const float step = float_of((inside & kInfinityBits) - ((23 - dropped_bits(inside)) << 23));
      const float fine = float_of(magnitude) + static_cast<float>(past_code) * step;
      return float_of(bits_of(fine) ^ (bits_of(coarse) & kSignBit));
    } else {
      // The steps are the code of a float with eight more bits of mantissa.
      const uint32_t body = pair.code & 0x7F;
      const uint32_t steps = (body << 8) + past_code;
      const uint32_t infinity = F::non_finite_code(kInfinityBits);
      const uint32_t special = body == infinity ? bits_of(F::decode(infinity)) : kNanBits;
      const uint32_t magnitude =
          body < infinity ? bits_of(F::magnitude_at(steps << kDropped)) : special;
      return float_of(magnitude | ((pair.code << 24) & kSignBit));
    }
  }

 private:
  static constexpr bool kTapered = kIsTapered<F>;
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

}  // namespace ottava
