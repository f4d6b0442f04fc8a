// RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * (weight + offset), in fp32 and rounded once.
#pragma once

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava::fused {

struct Norm {
  Matrix weight;  ///< one row; absent for a gain of one
  float epsilon = 0.0F;
  float offset = 0.0F;  ///< one for a weight that starts at zero
};

/// `output` is row-major. If `amax` is present, it receives the output's amax when it is 1x1, and
/// else that of each row.
void rms_norm(const Context& context, const Norm& norm, const Matrix& input, const Matrix& output,
              const Matrix& amax = {});

/// `grad_input` is row-major. Either result may be absent.
void rms_norm_backward(const Context& context, const Norm& norm, const Matrix& input,
                       const Matrix& grad_output, const Matrix& grad_input,
                       const Matrix& grad_weight);

}  // namespace ottava::fused
