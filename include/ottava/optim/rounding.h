// Stochastic rounding: a value goes to one of its two neighbours, and its mean is the value.
// `noise` is uniform over 32 bits. A value that the format holds is never changed.
#pragma once

#include "ottava/dtype.h"
#include "ottava/format.h"

namespace ottava::optim {

struct Rounded {
  uint32_t code;
  float value;  ///< what the code stands for
};

/// Rounds a magnitude within the format's range.
template <int ExponentBits, int MantissaBits>
OTTAVA_INLINE Rounded round_magnitude(MiniFloat<ExponentBits, MantissaBits> /*format*/,
                                      float magnitude, uint32_t noise) {
  using Mini = MiniFloat<ExponentBits, MantissaBits>;
  constexpr uint32_t kLowestNormal = power_of_two_bits(Mini::kMinExponent);
  // Doubles a normal value and lifts a subnormal one into the binade that this frees. Codes are
  // then evenly spaced in fp32's bit patterns.
  const float lifted = magnitude + float_of(larger(bits_of(magnitude), kLowestNormal));
  const uint32_t noisy = bits_of(lifted) + (noise >> (32 - Mini::kDroppedBits));
  const float rounded = float_of(noisy >> Mini::kDroppedBits << Mini::kDroppedBits);
  return {(noisy - kLowestNormal) >> Mini::kDroppedBits,
          smaller(0.5F * rounded, rounded - float_of(kLowestNormal))};
}

/// NaN and infinity are kept, and overflow gives infinity.
template <class T>
OTTAVA_INLINE T round_stochastically(float value, uint32_t noise);

template <>
OTTAVA_INLINE float round_stochastically<float>(float value, uint32_t /*noise*/) {
  return value;
}

template <>
OTTAVA_INLINE BF16 round_stochastically<BF16>(float value, uint32_t noise) {
  const uint32_t rounded = bits_of(value) + (noise >> 16);
  return {static_cast<uint16_t>((value != value ? kNanBits : rounded) >> 16)};
}

template <>
OTTAVA_INLINE F16 round_stochastically<F16>(float value, uint32_t noise) {
  const float bounded = float_of(smaller(magnitude_bits(value), power_of_two_bits(16)));
  const uint32_t rounded =
      round_magnitude(MiniFloat<5, 10>{}, bounded, noise).code | ((bits_of(value) >> 16) & 0x8000);
  return {static_cast<uint16_t>(value != value ? 0x7FFF : rounded)};
}

}  // namespace ottava::optim
