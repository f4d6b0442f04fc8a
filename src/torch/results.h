// The tensors that an operator allocates and returns, with the views that the core fills.
#pragma once

#include "ottava/linear.h"
#include "views.h"

namespace ottava::binding {

/// An uninitialised contiguous tensor. The view has its leading axes merged into rows.
struct Result {
  Tensor tensor;
  Matrix view;
};

Result new_result(const TorchContext& context, const std::vector<int64_t>& shape, DType dtype);

/// An empty tensor and an absent view, unless a dtype asks for the gradient.
Result new_gradient(const TorchContext& context, const std::vector<int64_t>& shape,
                    std::optional<ScalarType> type);

/// The operand buffer behind the `saved_input` of a layer that has its input. Empty if not
/// `wanted`.
Tensor attach_saved_input(const TorchContext& context, const Recipe& recipe, bool wanted,
                          LinearForward& layer);

/// The tensor behind the `saved_amax` of a layer that has its weight.
Tensor attach_saved_amax(const TorchContext& context, const Recipe& recipe, LinearForward& layer);

}  // namespace ottava::binding
