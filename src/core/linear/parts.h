// The parts of a layer's passes, for fused blocks, which run their own kernels between them.
#pragma once

#include "ottava/linear.h"

namespace ottava {

/// The options under which a layer would cast its X and its dY, for a kernel that casts them
/// itself.
CastOptions input_options(const Recipe& recipe, const LinearForward& layer);
CastOptions grad_output_options(const Recipe& recipe, const LinearBackward& layer);

/// The first part of linear_backward: casts dY, and computes the bias gradient and dX. Returns
/// dY^T for the second part.
OwnedOperand run_dgrad(const Context& context, const Recipe& recipe, const LinearBackward& layer);

/// The second part, which computes dW. Only this one reads `layer.wgrad.operand`.
void run_wgrad(const Context& context, const LinearBackward& layer, const Operand& grad_output_t);

}  // namespace ottava
