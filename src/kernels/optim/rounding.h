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
  const uint32_t noisy = Mini::position_of(magnitude) + (noise >> (32 - Mini::kDroppedBits));
  const uint32_t code = noisy >> Mini::kDroppedBits;
  return {code, Mini::magnitude_at(code << Mini::kDroppedBits)};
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
  const float bounded = capped_magnitude(value, 0x1p16F);
  const uint32_t rounded =
      round_magnitude(MiniFloat<5, 10>{}, bounded, noise).code | ((bits_of(value) >> 16) & 0x8000);
  return {static_cast<uint16_t>(value != value ? 0x7FFF : rounded)};
}

}  // namespace ottava::optim
