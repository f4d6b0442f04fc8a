// Largest magnitudes, taken on an element type's own bits so that 16-bit types fill a vector.
#pragma once

#include "ottava/dtype.h"

namespace ottava::cpu {

OTTAVA_INLINE uint32_t raw_magnitude(float value) { return magnitude_bits(value); }
OTTAVA_INLINE uint16_t raw_magnitude(BF16 value) { return value.bits & 0x7FFF; }
OTTAVA_INLINE uint16_t raw_magnitude(F16 value) { return value.bits & 0x7FFF; }

template <class T>
using RawMagnitude = decltype(raw_magnitude(T{}));

/// Returns a magnitude as the bits of an fp32, with one pattern for all NaNs.
template <class T>
OTTAVA_INLINE uint32_t widen(RawMagnitude<T> raw) {
  const uint32_t bits = bits_of(to_float(std::bit_cast<T>(raw)));
  return bits > kInfinityBits ? kNanBits : bits;
}

template <class T>
OTTAVA_INLINE RawMagnitude<T> largest_magnitude(const T* values, int64_t count) {
  RawMagnitude<T> largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = larger(largest, raw_magnitude(values[i]));
  return largest;
}

/// The largest magnitude in each column.
template <class T>
OTTAVA_INLINE void column_magnitudes(const T* values, int64_t stride, int64_t rows, int64_t cols,
                                     RawMagnitude<T>* __restrict largest) {
  for (int64_t col = 0; col < cols; ++col) largest[col] = raw_magnitude(values[col]);
  for (int64_t row = 1; row < rows; ++row) {
    const T* line = values + row * stride;
    for (int64_t col = 0; col < cols; ++col) {
      largest[col] = larger(largest[col], raw_magnitude(line[col]));
    }
  }
}

}  // namespace ottava::cpu
