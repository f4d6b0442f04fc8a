// Applying a scale to a decoded value, without overflow at the top of the result's range.
#pragma once

#include "ottava/dtype.h"

namespace ottava {

/// The power of two just past a floating dtype's range, as fp32 holds it.
OTTAVA_INLINE uint32_t past_range_bits(DType dtype) {
  return dtype == DType::kF16 ? power_of_two_bits(16) : kInfinityBits;
}

/// Whether a plain multiplication equals `rescale` for every code, under scales up to this one.
template <class F>
OTTAVA_INLINE bool stays_in_range(float scale, DType dtype) {
  return magnitude_bits(scale * F::kLargest) < past_range_bits(dtype);
}

/// value * scale, on its way to `dtype`. A dtype's largest numbers can round up to a code just past
/// its range, and come back as its largest rather than as infinity.
OTTAVA_INLINE float rescale(float value, float scale, DType dtype) {
  const float product = value * scale;
  const uint32_t past = past_range_bits(dtype);
  const uint32_t last_place = dtype == DType::kF32 ? 1 : dtype == DType::kF16 ? 1 << 13 : 1 << 16;
  const bool carried = magnitude_bits(product) == past && is_finite(value) && is_finite(scale);
  return float_of(bits_of(product) - (carried ? last_place : 0));
}

}  // namespace ottava
