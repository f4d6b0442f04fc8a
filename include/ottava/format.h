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

}  // namespace ottava
