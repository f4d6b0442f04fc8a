// The arguments that every AdamW operator has, however its parameters are stored.
#pragma once

#include "ottava/optim/adamw.h"
#include "views.h"

namespace ottava::binding {

using Tensors = std::vector<Tensor>;

/// `scales` is empty, or has one fp32 number for each gradient. A gradient that is not contiguous
/// is replaced by a copy, so `gradients` must outlive the views.
std::vector<optim::Gradient> gradient_views(const TorchContext& context, Tensors& gradients,
                                            const Tensors& scales);

/// `numbers` is lr, beta1, beta2, eps and weight_decay. `device_lr` replaces the first.
optim::Settings settings_of(const TorchContext& context, const Tensor& status,
                            const OptionalTensor& device_lr, const std::vector<double>& numbers,
                            const std::string& states, bool amsgrad, bool maximize);

/// `offsets` has the index of each shard's first element in its whole parameter.
std::vector<optim::ParameterState> state_views(const TorchContext& context,
                                               const std::vector<optim::Gradient>& gradients,
                                               const Tensors& moments, const Tensors& steps,
                                               const std::vector<int64_t>& offsets,
                                               const optim::Settings& settings);

}  // namespace ottava::binding
