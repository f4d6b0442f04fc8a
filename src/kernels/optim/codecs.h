// How one block of a moment becomes bytes and a scale.
//
// A codec is built from a block's `Scale`, which `fit` chooses from the bits of the block's largest
// magnitude and of its smallest one above zero. Zero bytes decode to zeros, and decoded values
// encode to themselves, so a round trip through fp32 loses nothing.
#pragma once

#include <type_traits>

#include "kernels/optim/rounding.h"
#include "ottava/scale.h"

#if defined(__CUDACC__)
#include <cuda_fp8.h>
#endif

namespace ottava::optim {

/// Before rounding, a second moment's root is zero or lies between these, so its square is normal.
inline constexpr uint32_t kLowestRoot = power_of_two_bits(-60);
inline constexpr uint32_t kHighestRoot = power_of_two_bits(63);

enum class Sign : uint8_t { kSigned, kUnsigned };

/// An 8-bit format under an `amax` scale (fp32) or a `pow2` scale (E8M0).
/// Unsigned values are divisors, so one above zero never rounds to zero.
template <class F, class ScaleType, Sign kSign>
class ScaledCodec {
 public:
  using Scale = ScaleType;
  static constexpr bool kNeedsLowest = false;
  static constexpr float kTop = F::kValueTarget;  ///< the largest value under a scale of one

  OTTAVA_INLINE static Scale fit(uint32_t top, uint32_t /*lowest*/) {
    // With a floor under the scale, an idle block decays to exact zeros and not to slow subnormals.
    constexpr uint32_t kFloor = kSign == Sign::kSigned ? power_of_two_bits(-40) : kLowestRoot;
    const float amax = float_of(smaller(larger(top, uint32_t{kFloor}), power_of_two_bits(126)));
    const Scaling scaling{kPowerOfTwo ? ScaleRule::kPow2 : ScaleRule::kAmax, F::kValueTarget};
    // A code has four significant bits, so its product with the other twenty is exact.
    return from_float<Scale>(float_of(bits_of(scaling.scale(amax)) & ~0xFU));
  }

  // The multiplier errs upward, so that the largest value always takes the top code.
  OTTAVA_INLINE explicit ScaledCodec(Scale scale)
      : scale_(to_float(scale)), multiplier_((kPowerOfTwo ? 1.0F : 1.0F + 0x1p-22F) / scale_) {}

  [[nodiscard]] OTTAVA_INLINE float decode(uint32_t code) const {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<F, E4M3>) {
      return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)) * scale_;
    }
#endif
    return F::decode(code) * scale_;
  }

  /// Rounds stochastically. The result's code has the sign, and its value is a magnitude.
  [[nodiscard]] OTTAVA_INLINE Rounded encode(float value, uint32_t noise) const {
    uint32_t scaled = bits_of(capped_magnitude(value * multiplier_, F::kValueTarget));
    if constexpr (kSign == Sign::kUnsigned) {
      scaled = bits_of(value) == 0 ? 0 : larger(scaled, bits_of(F::decode(1)));
    }
    const Rounded rounded = round_magnitude(F{}, float_of(scaled), noise);
    const uint32_t sign = kSign == Sign::kSigned ? bits_of(value) & kSignBit : 0;
    const uint32_t code = std::is_same_v<F, E4M3> ? opaque(rounded.code << 24 | sign) >> 24
                                                  : F::with_sign(rounded.code, sign >> 24);
    return {code, rounded.value * scale_};
  }

 private:
  static constexpr bool kPowerOfTwo = std::is_same_v<Scale, E8M0>;

  float scale_;
  float multiplier_;
};

/// An unsigned float that spends on mantissa whatever bits its block's range leaves free.
/// Code c above zero has the fp32 pattern `base + (c << shift)`. The scale is `base | shift`.
class FittedCodec {
 public:
  using Scale = uint32_t;
  static constexpr bool kNeedsLowest = true;

  OTTAVA_INLINE static Scale fit(uint32_t top, uint32_t lowest) {
    top = larger(top, uint32_t{kLowestRoot});
    lowest = lowest == 0 ? top : lowest;
    uint32_t shift = bit_width((top - lowest) | (0xFFU << kFinestShift)) - 8;
    if (steps_up(top, shift) - (lowest >> shift) >= kTopCode) ++shift;
    shift = smaller(shift, uint32_t{kCoarsestShift});
    return ((steps_up(top, shift) - kTopCode) << shift) | shift;
  }

  OTTAVA_INLINE explicit FittedCodec(Scale scale)
      : base_(scale & ~kShiftMask), shift_(scale & kShiftMask), step_(opaque(1U << shift_)) {}

  [[nodiscard]] OTTAVA_INLINE float decode(uint32_t code) const {
    return float_of(smaller(code, 1U) * base_ + code * step_);
  }

  /// Values under the block's range take the lowest code.
  [[nodiscard]] OTTAVA_INLINE Rounded encode(float value, uint32_t noise) const {
    const uint32_t least = smaller(bits_of(value), step_);  // zero or one step
    const uint32_t noisy = bits_of(value) + (noise >> (32 - shift_));
    const uint32_t code = larger<int32_t>(noisy - base_, least) >> shift_;
    return {code, float_of(least * (base_ >> shift_) + code * step_)};
  }

 private:
  static constexpr uint32_t kTopCode = 255;
  static constexpr uint32_t kShiftMask = 31;
  static constexpr uint32_t kFinestShift = 8;     // leaves room for the shift under `base`
  static constexpr uint32_t kCoarsestShift = 21;  // two bits of mantissa
  static_assert(kLowestRoot >= kTopCode << kCoarsestShift, "`base` must not be negative");

  OTTAVA_INLINE static uint32_t steps_up(uint32_t bits, uint32_t shift) {
    return ((bits - 1) >> shift) + 1;
  }

  uint32_t base_;
  uint32_t shift_;
  uint32_t step_;
};

}  // namespace ottava::optim
