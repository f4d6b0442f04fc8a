// RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * (weight + offset), in fp32 and rounded once.
#pragma once

#include <cmath>

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava::fused {

struct Norm {
  Matrix weight;  ///< one row; absent for a gain of one
  float epsilon = 0.0F;
  float offset = 0.0F;  ///< one for a weight that starts at zero

  /// What a row is multiplied by, from the sum of its squares.
  [[nodiscard]] OTTAVA_INLINE float factor(float squares, int64_t cols) const {
    return 1.0F / sqrtf(squares / static_cast<float>(cols) + epsilon);
  }
};

/// The backward pass of one row, from the sums of x * x and of x * dy * gain.
struct NormRow {
  OTTAVA_INLINE NormRow(const Norm& norm, float squares, float products, int64_t cols)
      : factor(norm.factor(squares, cols)), along(products * factor / static_cast<float>(cols)) {}

  [[nodiscard]] OTTAVA_INLINE float grad_input(float x, float dy, float gain) const {
    return (dy * gain - x * factor * along) * factor;
  }
  [[nodiscard]] OTTAVA_INLINE float grad_weight(float x, float dy) const { return x * factor * dy; }

  float factor;
  float along;  ///< the gradient's component along the normalised row
};

/// `output` is row-major. `amax` receives its amax, if it is 1x1, or that of each row; or is
/// absent.
void rms_norm(const Context& context, const Norm& norm, const Matrix& input, const Matrix& output,
              const Matrix& amax = {});

/// `grad_input` is row-major. Either result may be absent.
void rms_norm_backward(const Context& context, const Norm& norm, const Matrix& input,
                       const Matrix& grad_output, const Matrix& grad_input,
                       const Matrix& grad_weight);

}  // namespace ottava::fused
