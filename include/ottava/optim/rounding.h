// Stochastic rounding: a value goes to one of its two neighbours, and its mean is the value.
// `noise` is uniform over 32 bits. A value that the format holds is never changed.
#pragma once

#include "ottava/dtype.h"
#include "ottava/format.h"

namespace ottava::optim {

/// The code of a magnitude within the format's range.
template <int ExponentBits, int MantissaBits>
OTTAVA_INLINE uint32_t stochastic_code(MiniFloat<ExponentBits, MantissaBits> /*format*/,
                                       float magnitude, uint32_t noise) {
  using Mini = MiniFloat<ExponentBits, MantissaBits>;
  constexpr uint32_t kLowestNormal = power_of_two_bits(Mini::kMinExponent);
  // Doubles a normal value and lifts a subnormal one into the binade that this frees. Codes are
  // then evenly spaced in fp32's bit patterns.
  const float lifted = magnitude + float_of(larger(bits_of(magnitude), kLowestNormal));
  return (bits_of(lifted) - kLowestNormal + (noise >> (32 - Mini::kDroppedBits))) >>
         Mini::kDroppedBits;
}

OTTAVA_INLINE uint32_t stochastic_code(HiF8 /*format*/, float magnitude, uint32_t noise) {
  constexpr uint32_t kLowest = power_of_two_bits(-22);
  const bool tiny = bits_of(magnitude) < kLowest;
  const uint32_t bits = bits_of(magnitude + float_of(tiny ? kLowest : 0));
  const int32_t exponent = static_cast<int32_t>(bits >> 23) - 127;
  const uint32_t dropped = HiF8::dropped_bits(larger(exponent, -exponent));
  const uint32_t rounded = (bits + (noise >> (32 - dropped))) >> dropped << dropped;
  return HiF8::encode_magnitude(float_of(rounded) - float_of(tiny ? kLowest : 0));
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
      stochastic_code(MiniFloat<5, 10>{}, bounded, noise) | ((bits_of(value) >> 16) & 0x8000);
  return {static_cast<uint16_t>(value != value ? 0x7FFF : rounded)};
}

}  // namespace ottava::optim
