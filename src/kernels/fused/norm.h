// RMSNorm's arithmetic for one row, once its sums are known.
#pragma once

#include <cmath>

#include "ottava/fused/norm.h"

namespace ottava::fused {

/// What a row is multiplied by, from the sum of its squares.
OTTAVA_INLINE float norm_factor(const Norm& norm, float squares, int64_t cols) {
  return 1.0F / sqrtf(squares / static_cast<float>(cols) + norm.epsilon);
}

/// The backward pass of one row, from the sums of x * x and of x * dy * gain.
struct NormRow {
  OTTAVA_INLINE NormRow(const Norm& norm, float squares, float products, int64_t cols)
      : factor(norm_factor(norm, squares, cols)),
        along(products * factor / static_cast<float>(cols)) {}

  [[nodiscard]] OTTAVA_INLINE float grad_input(float x, float dy, float gain) const {
    return (dy * gain - x * factor * along) * factor;
  }
  [[nodiscard]] OTTAVA_INLINE float grad_weight(float x, float dy) const { return x * factor * dy; }

  float factor;
  float along;  ///< the gradient's component along the normalised row
};

}  // namespace ottava::fused
