// Operators behind ottava.optim.
#include <torch/csrc/stable/ops.h>

#include "optim_views.h"
#include "ottava/backend/error.h"

namespace ottava::binding {
namespace {

float* float_data(const TorchContext& context, const Tensor& tensor, int64_t count,
                  const char* name) {
  return static_cast<float*>(flat_data(context, tensor, DType::kF32, count, name));
}

const float* optional_number(const TorchContext& context, const OptionalTensor& tensor,
                             const char* name) {
  return tensor ? float_data(context, *tensor, 1, name) : nullptr;
}

constexpr int64_t kStatusFloats = sizeof(optim::StepStatus) / sizeof(float);

optim::StepStatus* status_data(const TorchContext& context, const Tensor& status) {
  return reinterpret_cast<optim::StepStatus*>(
      float_data(context, status, kStatusFloats, "the step status"));
}

void* moments_data(const TorchContext& context, const Tensor& moments, optim::States states,
                   int64_t count, bool amsgrad) {
  return flat_data(context, moments, DType::kByte, optim::state_bytes(states, count, amsgrad),
                   "the buffer of moments");
}

bool is_contiguous(const Tensor& tensor) {
  return tensor.layout() == torch::headeronly::Layout::Strided && tensor.is_contiguous();
}

Tensor contiguous_copy(const TorchContext& context, const Tensor& tensor, const char* name) {
  checked_data(context, tensor, name);  // refuses what could not be copied
  return torch::stable::contiguous(tensor);
}

optim::Dense dense_view(const TorchContext& context, const Tensor& tensor, int64_t count,
                        const char* name) {
  const Matrix row = flat_float_view(context, tensor, count, name);
  return {row.data, row.dtype};
}

int64_t state_bytes_op(int64_t count, const std::string& states, bool amsgrad) {
  return optim::state_bytes(optim::parse_states(states), count, amsgrad);
}

void add_squared_norm_op(const Tensor& total, Tensors gradients, const Tensors& scales,
                         double weight) {
  const TorchContext context(total);
  optim::add_squared_norm(context, gradient_views(context, gradients, scales), weight,
                          typed_data<double>(context, total, ScalarType::Double, "the total"));
}

Tensor compute_step_status_op(const Tensor& squared_norm, const OptionalTensor& skips,
                              double max_norm, const OptionalTensor& loss_scale,
                              const OptionalTensor& overflow) {
  const TorchContext context(squared_norm);
  Tensor status = context.empty({kStatusFloats}, DType::kF32);
  optim::StepCheck step_check{
      .squared_norm = typed_data<double>(context, squared_norm, ScalarType::Double, "the norm"),
      .loss_scale = optional_number(context, loss_scale, "the loss scale"),
      .overflow = optional_number(context, overflow, "the overflow flag"),
      .max_norm = max_norm,
      .status = status_data(context, status)};
  if (skips) {
    step_check.skips = typed_data<optim::SkipCounts>(context, *skips, ScalarType::Long, "skips");
  }
  optim::compute_step_status(context, step_check);
  return status;
}

// `masters` has the master weights of the first parameters, as many as have one.
void adamw_update_op(Tensors parameters, Tensors gradients, const Tensors& scales,
                     const Tensors& moments, const Tensors& steps,
                     const std::vector<int64_t>& offsets, const Tensor& status,
                     const OptionalTensor& device_lr, const std::vector<double>& numbers,
                     const std::string& states, bool amsgrad, bool maximize,
                     const Tensors& masters) {
  const TorchContext context(status);
  const auto settings = settings_of(context, status, device_lr, numbers, states, amsgrad, maximize);
  const auto parameter_states = state_views(context, gradient_views(context, gradients, scales),
                                            moments, steps, offsets, settings);
  require(parameters.size() == parameter_states.size(),
          "there must be one gradient for each parameter");
  require(masters.size() <= parameter_states.size(),
          "there are more master weights than parameters");

  // Moments are in logical order, so a parameter in another order is updated through a copy.
  std::vector<std::pair<Tensor, Tensor>> reordered;
  std::vector<optim::Update<optim::Dense>> updates;
  std::vector<optim::Update<optim::WithMaster>> with_master;
  updates.reserve(parameter_states.size() - masters.size());
  with_master.reserve(masters.size());
  for (size_t i = 0; i < parameter_states.size(); ++i) {
    if (!is_contiguous(parameters[i])) {
      reordered.emplace_back(parameters[i], contiguous_copy(context, parameters[i], "a parameter"));
      parameters[i] = reordered.back().second;
    }
    const int64_t count = parameter_states[i].gradient.count;
    const optim::Dense parameter = dense_view(context, parameters[i], count, "a parameter");
    if (i < masters.size()) {
      require(parameter.dtype != DType::kF32, "only a 16-bit parameter has a master weight");
      with_master.push_back({{parameter, float_data(context, masters[i], count, "a master weight")},
                             parameter_states[i]});
    } else {
      updates.push_back({parameter, parameter_states[i]});
    }
    optim::check_state(parameter_states[i]);  // before either list is changed
  }
  optim::update<optim::Dense>(context, updates, settings);
  optim::update<optim::WithMaster>(context, with_master, settings);
  for (auto& [original, copy] : reordered) torch::stable::copy_(original, copy);
}

Tensor decode_moments_op(const Tensor& moments, int64_t count, const std::string& name,
                         bool amsgrad) {
  const TorchContext context(moments);
  const optim::States states = optim::parse_states(name);
  void* buffer = moments_data(context, moments, states, count, amsgrad);
  Tensor values = context.empty({optim::moment_count(amsgrad), count}, DType::kF32);
  optim::decode_moments(context, states,
                        {buffer, static_cast<float*>(values.data_ptr()), count, amsgrad});
  return values;
}

Tensor encode_moments_op(const Tensor& values, const std::string& name) {
  const TorchContext context(values);
  const optim::States states = optim::parse_states(name);
  require(values.dim() == 2 && (values.size(0) == 2 || values.size(0) == 3),
          "the moments must be a matrix of two or three rows");
  const bool amsgrad = values.size(0) == 3;
  const int64_t count = values.size(1);
  float* data = float_data(context, values, values.numel(), "the matrix of moments");
  Tensor moments = context.empty({optim::state_bytes(states, count, amsgrad)}, DType::kByte);
  torch::stable::zero_(moments);
  optim::encode_moments(context, states, {moments.data_ptr(), data, count, amsgrad});
  return moments;
}

void accumulate_gradient_op(const Tensor& data, const Tensor& scale, Tensor addend, double alpha,
                            bool overwrite) {
  const TorchContext context(data);
  const int64_t count = data.numel();
  if (!is_contiguous(addend)) addend = contiguous_copy(context, addend, "the addend");
  optim::accumulate(
      context, {.data = static_cast<F16*>(flat_data(context, data, DType::kF16, count, "the sum")),
                .scale = float_data(context, scale, 1, "the scale"),
                .addend = dense_view(context, addend, count, "the addend"),
                .count = count,
                .alpha = static_cast<float>(alpha),
                .overwrite = overwrite});
}

}  // namespace

std::vector<optim::Gradient> gradient_views(const TorchContext& context, Tensors& gradients,
                                            const Tensors& scales) {
  require(scales.empty() || scales.size() == gradients.size(),
          "there must be one scale for each gradient, or none");
  std::vector<optim::Gradient> views;
  views.reserve(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    Tensor& gradient = gradients[i];
    if (!is_contiguous(gradient)) gradient = contiguous_copy(context, gradient, "a gradient");
    const int64_t count = gradient.numel();
    views.push_back({dense_view(context, gradient, count, "a gradient"),
                     scales.empty() ? nullptr : float_data(context, scales[i], 1, "a scale"),
                     count});
  }
  return views;
}

optim::Settings settings_of(const TorchContext& context, const Tensor& status,
                            const OptionalTensor& device_lr, const std::vector<double>& numbers,
                            const std::string& states, bool amsgrad, bool maximize) {
  require(numbers.size() == 5, "the numbers must be lr, beta1, beta2, eps and weight_decay");
  return {.lr = numbers[0],
          .device_lr = optional_number(context, device_lr, "the learning rate"),
          .beta1 = numbers[1],
          .beta2 = numbers[2],
          .eps = numbers[3],
          .weight_decay = numbers[4],
          .amsgrad = amsgrad,
          .maximize = maximize,
          .states = optim::parse_states(states),
          .status = status_data(context, status)};
}

std::vector<optim::ParameterState> state_views(const TorchContext& context,
                                               const std::vector<optim::Gradient>& gradients,
                                               const Tensors& moments, const Tensors& steps,
                                               const std::vector<int64_t>& offsets,
                                               const optim::Settings& settings) {
  const size_t count = gradients.size();
  require(moments.size() == count && steps.size() == count && offsets.size() == count,
          "each gradient needs moments, a step count and an offset");
  const TorchContext host(torch::stable::Device{torch::headeronly::DeviceType::CPU});
  std::vector<optim::ParameterState> parameter_states;
  parameter_states.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const bool offloaded = context.device_type() != DeviceType::kCpu && moments[i].is_cpu();
    parameter_states.push_back({
        .gradient = gradients[i],
        .moments = moments_data(offloaded ? host : context, moments[i], settings.states,
                                gradients[i].count, settings.amsgrad),
        .step = typed_data<int64_t>(context, steps[i], ScalarType::Long, "a step count"),
        .offset = static_cast<uint32_t>(offsets[i]),
        .offloaded = offloaded,
    });
  }
  return parameter_states;
}

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("state_bytes(int count, str states, bool amsgrad) -> int");
  library.def(
      "add_squared_norm(Tensor(a!) total, Tensor[] gradients, Tensor[] scales, float weight) "
      "-> ()");
  library.def(
      "compute_step_status(Tensor squared_norm, Tensor(a!)? skips, float max_norm, "
      "Tensor? loss_scale, Tensor? overflow) -> Tensor");
  library.def(
      "adamw_update(Tensor(a!)[] parameters, Tensor[] gradients, Tensor[] scales, "
      "Tensor(b!)[] moments, Tensor(c!)[] steps, int[] offsets, Tensor status, "
      "Tensor? device_lr, float[] numbers, str states, bool amsgrad, bool maximize, "
      "Tensor(d!)[] masters) -> ()");
  library.def("decode_moments(Tensor moments, int count, str states, bool amsgrad) -> Tensor");
  library.def("encode_moments(Tensor values, str states) -> Tensor");
  library.def(
      "accumulate_gradient(Tensor(a!) data, Tensor(b!) scale, Tensor addend, float alpha, "
      "bool overwrite) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("state_bytes", TORCH_BOX(&state_bytes_op));
  library.impl("add_squared_norm", TORCH_BOX(&add_squared_norm_op));
  library.impl("compute_step_status", TORCH_BOX(&compute_step_status_op));
  library.impl("adamw_update", TORCH_BOX(&adamw_update_op));
  library.impl("decode_moments", TORCH_BOX(&decode_moments_op));
  library.impl("encode_moments", TORCH_BOX(&encode_moments_op));
  library.impl("accumulate_gradient", TORCH_BOX(&accumulate_gradient_op));
}

}  // namespace ottava::binding
