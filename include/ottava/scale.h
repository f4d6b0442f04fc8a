// Scale rules. A stored scale s satisfies x ~ value(code) * s.
#pragma once

#include "ottava/bits.h"

namespace ottava {

enum class ScaleRule : uint8_t {
  kAmax,       ///< amax / target
  kPow2,       ///< the next power of two up from that; never clips
  kPow2Floor,  ///< 2^(floor(log2 amax) - floor(log2 target)), the OCP MX 1.0 rule; may clip
  kDelayed,    ///< as kAmax, from the amax of earlier steps
  kGiven,      ///< the caller's scales
  kStatic,     ///< one number
};

/// Scales stay within 2^-126 to 2^126, where both s and 1/s are normal.
inline constexpr int kScaleExponentLimit = 126;

struct Scaling {
  ScaleRule rule = ScaleRule::kAmax;
  float target = 1.0F;  ///< where the amax lands; for kStatic, the scale itself

  /// The scale of a block from its basis: its amax, or for kGiven the scale that is asked for.
  /// A non-finite amax, or a given scale that is not positive, makes the whole block NaN.
  [[nodiscard]] OTTAVA_INLINE float scale(float basis) const {
    const uint32_t bits = bits_of(rule == ScaleRule::kStatic ? target : basis);
    uint32_t result = bits;
    if (rule == ScaleRule::kAmax || rule == ScaleRule::kDelayed) {
      result = bits_of(basis / target);
    } else if (gives_powers_of_two()) {
      const uint32_t top = bits_of(target);
      const bool up = rule == ScaleRule::kPow2 && (bits & kMantissaMask) > (top & kMantissaMask);
      const int exponent =
          static_cast<int>(bits >> 23) - static_cast<int>(top >> 23) + (up ? 1 : 0);
      result = power_of_two_bits(larger(exponent, -kScaleExponentLimit));
    }
    result = larger(result, power_of_two_bits(-kScaleExponentLimit));
    result = smaller(result, power_of_two_bits(kScaleExponentLimit));
    const bool invalid = bits >= kInfinityBits || (rule == ScaleRule::kGiven && bits == 0);
    return float_of(invalid ? kNanBits : result);
  }

  [[nodiscard]] OTTAVA_INLINE bool gives_powers_of_two() const {
    return rule == ScaleRule::kPow2 || rule == ScaleRule::kPow2Floor;
  }

  [[nodiscard]] OTTAVA_INLINE bool needs_amax() const {
    return rule != ScaleRule::kGiven && rule != ScaleRule::kStatic;
  }
};

/// What `encode` multiplies by. Zero under a NaN scale, which already spoils the block.
OTTAVA_INLINE float multiplier_of(float scale) { return is_finite(scale) ? 1.0F / scale : 0.0F; }

/// A scale is the product of these two. Multiplying a code by the first is exact in bf16, and
/// the second, in [1, 2), cannot overflow or underflow when two of them meet in a GEMM.
OTTAVA_INLINE float exponent_part(float scale) {
  return is_finite(scale) ? float_of(bits_of(scale) & ~kMantissaMask) : scale;
}

OTTAVA_INLINE float mantissa_part(float scale) {
  return float_of((bits_of(scale) & kMantissaMask) | power_of_two_bits(0));
}

}  // namespace ottava
