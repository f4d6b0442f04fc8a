// The 8-bit formats. Each is a header under formats/, listed here.
#pragma once

#include <array>
#include <cstddef>
#include <tuple>
#include <type_traits>

#include "ottava/formats/e4m3.h"
#include "ottava/formats/e5m2.h"
#include "ottava/formats/hif8.h"

namespace ottava {

/// The table of formats. Every dispatch is generated from it, so a new format is one more entry.
using FormatTable = std::tuple<E4M3, E5M2, HiF8>;

inline constexpr size_t kFormatCount = std::tuple_size_v<FormatTable>;

template <size_t Row>
using FormatAt = std::tuple_element_t<Row, FormatTable>;

/// A format at run time is its position in the table. It needs a name here only if code names it.
enum class Format : uint8_t { kE4M3, kE5M2, kHiF8 };

static_assert(std::is_same_v<FormatAt<0>, E4M3> && std::is_same_v<FormatAt<1>, E5M2> &&
                  std::is_same_v<FormatAt<2>, HiF8>,
              "add a new format at the end of the table");

inline constexpr std::array<Format, kFormatCount> kFormats = [] {
  std::array<Format, kFormatCount> formats{};
  for (size_t row = 0; row < kFormatCount; ++row) formats[row] = static_cast<Format>(row);
  return formats;
}();

/// Calls `function`, on the host, with a value of the format's type.
template <size_t Row = 0, class Function>
decltype(auto) with_format(Format format, Function&& function) {
  using F = FormatAt<Row>;
  static_assert(F::kSmallest >= 0x1p-23F && F::kLargest < 0x1p16F,
                "the kernels' look-up tables and exponent shifts cover only this range");
  if constexpr (Row + 1 < kFormatCount) {
    if (static_cast<size_t>(format) != Row) return with_format<Row + 1>(format, function);
  }
  return function(F{});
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
