// The 8-bit formats. Each is a header under formats/, listed here.
#pragma once

#include <array>

#include "ottava/formats/e4m3.h"
#include "ottava/formats/e5m2.h"
#include "ottava/formats/hif8.h"

namespace ottava {

enum class Format : uint8_t { kE4M3, kE5M2, kHiF8 };

inline constexpr std::array kFormats = {Format::kE4M3, Format::kE5M2, Format::kHiF8};

/// Calls `function` with a value of the format's type.
template <class Function>
decltype(auto) with_format(Format format, Function&& function) {
  switch (format) {
    case Format::kE5M2:
      return function(E5M2{});
    case Format::kHiF8:
      return function(HiF8{});
    case Format::kE4M3:
      break;
  }
  return function(E4M3{});
}

/// The code of value * multiplier, for a finite multiplier that is not negative. A finite value
/// saturates, even if the product overflows; NaN and infinity stay non-finite.
template <class F>
OTTAVA_INLINE uint8_t encode(float value, float multiplier) {
  const uint32_t magnitude = magnitude_bits(value);
  const uint32_t scaled = smaller(bits_of(float_of(magnitude) * multiplier), bits_of(F::kLargest));
  const uint32_t finite = F::encode_magnitude(float_of(scaled));
  const uint32_t code = magnitude < kInfinityBits ? finite : F::non_finite_code(magnitude);
  return static_cast<uint8_t>(F::with_sign(code, (bits_of(value) >> 24) & 0x80));
}

/// A Dither's lift for the magnitude of a value with these bits. A format with only one zero lifts
/// towards plus infinity, so that its zero stands for one gap of values, as every other code does.
template <class F>
OTTAVA_INLINE uint32_t lift_of_magnitude(uint32_t lift, uint32_t bits) {
  const bool has_negative_zero = F::with_sign(0, 0x80) != 0;
  return has_negative_zero ? lift : lift ^ (0 - (bits >> 31));
}

/// The code of a value that is already scaled, under a Dither's lift. Infinity saturates.
template <class F>
OTTAVA_INLINE uint32_t dithered_code(float scaled, uint32_t lift) {
  const uint32_t code = F::encode_magnitude(capped_magnitude(scaled, F::kLargest),
                                            lift_of_magnitude<F>(lift, bits_of(scaled)));
  return F::with_sign(code, (bits_of(scaled) >> 24) & 0x80);
}

/// `encode` under a Dither's lift.
template <class F>
OTTAVA_INLINE uint8_t encode(float value, float multiplier, uint32_t lift) {
  const uint32_t sign = (bits_of(value) >> 24) & 0x80;
  const uint32_t special = F::with_sign(F::non_finite_code(magnitude_bits(value)), sign);
  const uint32_t finite = dithered_code<F>(value * multiplier, lift);
  return static_cast<uint8_t>(is_finite(value) ? finite : special);
}

}  // namespace ottava
