// A norm, a gate, and layers that run together, forward and backward.
#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"
#include "ottava/fused/block.h"
#include "results.h"

namespace ottava::binding {
namespace {

using Tensors = std::vector<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

fused::Activation parse_activation(const std::string& name) {
  if (name == "silu") return fused::kSilu;
  require(name == "gelu_tanh", "unknown activation '", name, "'; choose silu or gelu_tanh");
  return fused::kGeluTanh;
}

fused::Norm norm_of(const TorchContext& context, const OptionalTensor& weight, double epsilon,
                    double offset) {
  return {optional_view(context, weight, "the norm's weight"), static_cast<float>(epsilon),
          static_cast<float>(offset)};
}

Matrix tokens_view(const TorchContext& context, Tensor& tensor, const char* name) {
  require(tensor.dim() > 0, name, " needs at least one axis");
  return rows_view(context, tensor, name);
}

// Returns the output, and the amaxes that spare its cast under `recipe` a read, if any do.
std::tuple<Tensor, Tensor> norm_forward(Tensor input, const OptionalTensor& weight, double epsilon,
                                        double offset, ScalarType dtype,
                                        const std::optional<std::string>& recipe) {
  const TorchContext context(input);
  const Matrix x = tokens_view(context, input, "the input");
  const std::optional<CastSpec> spec = recipe ? parse_recipe(*recipe).input : std::nullopt;
  const int64_t count =
      spec && fused::wants_amax(spec) ? Block::count(spec->block.rows, x.rows) : 0;
  const Result output =
      new_result(context, with_last_size(input, x.cols), float_dtype(dtype, "dtype"));
  const Result amax = new_result(context, {count, 1}, DType::kF32);
  fused::rms_norm(context, norm_of(context, weight, epsilon, offset), x, output.view, amax.view);
  return {output.tensor, amax.tensor};
}

// A gradient that is not asked for is empty.
std::tuple<Tensor, Tensor> norm_backward(Tensor grad_output, Tensor input,
                                         const OptionalTensor& weight, double epsilon,
                                         double offset, bool of_input, bool of_weight) {
  const TorchContext context(input);
  const Matrix x = tokens_view(context, input, "the input");
  const fused::Norm norm = norm_of(context, weight, epsilon, offset);
  require(!of_weight || weight.has_value(), "this norm has no weight to take the gradient of");
  const Result dx = new_result(context, with_last_size(input, of_input ? x.cols : 0), x.dtype);
  Tensor dw = context.empty({of_weight ? x.cols : 0}, norm.weight.dtype);
  fused::rms_norm_backward(context, norm, x,
                           tokens_view(context, grad_output, "the output gradient"), dx.view,
                           matrix_view(context, dw, "the weight's gradient"));
  return {dx.tensor, dw};
}

Tensor gate_forward(Tensor projected, const std::string& activation) {
  const TorchContext context(projected);
  const Matrix x = tokens_view(context, projected, "the input");
  const Result hidden = new_result(context, with_last_size(projected, x.cols / 2), x.dtype);
  fused::gate_forward(context, parse_activation(activation), x, hidden.view);
  return hidden.tensor;
}

Tensor gate_backward(Tensor grad_output, Tensor projected, const std::string& activation) {
  const TorchContext context(projected);
  const Matrix x = tokens_view(context, projected, "the input");
  const Result dx = new_result(context, with_last_size(projected, x.cols), x.dtype);
  fused::gate_backward(context, parse_activation(activation), x,
                       tokens_view(context, grad_output, "the output gradient"), dx.view);
  return dx.tensor;
}

Matrix state_view(const TorchContext& context, const Tensors& states, size_t layer) {
  return layer < states.size() ? float_view(context, states[layer], "a scale state") : Matrix{};
}

// The layers share the input. With an activation they form a gated MLP, and the last is down.
// Returns each layer's output, X^T as an operand buffer, and each layer's amaxes for backward.
std::tuple<Tensors, Tensor, Tensors> forward(
    Tensor input, const OptionalTensor& input_amax, const Tensors& weights,
    const OptionalTensors& weight_scales, const OptionalTensors& biases, const Tensors& states,
    const std::string& text, const std::vector<int64_t>& out_features,
    const std::optional<std::string>& activation, ScalarType dtype, bool save_input) {
  const TorchContext context(input);
  const Recipe recipe = parse_recipe(text);
  const size_t count = weights.size();
  require(count > 0 && weight_scales.size() == count && biases.size() == count &&
              out_features.size() == count,
          "each of one or more layers needs an entry in every list");
  const Matrix x = tokens_view(context, input, "the input");

  std::vector<LinearForward> layers(count);
  Tensors outputs;
  Tensors amaxes;
  for (size_t i = 0; i < count; ++i) {
    const bool down = activation && i > 0 && i + 1 == count;
    const int64_t features = down ? out_features[0] / (count == 2 ? 2 : 1) : x.cols;
    LinearForward& layer = layers[i];
    layer.weight = operand_of(context, weights[i], weight_scales[i], out_features[i], features,
                              recipe.weight, "the weight for this input");
    layer.bias = optional_view(context, biases[i], "the bias");
    layer.state = state_view(context, states, i);
    layer.index = i;
    const Result output =
        new_result(context, with_last_size(input, out_features[i]), float_dtype(dtype, "dtype"));
    layer.output = output.view;
    outputs.push_back(output.tensor);
    amaxes.push_back(attach_saved_amax(context, recipe, layer));
  }

  layers[0].input = CastSource::measured(x, optional_view(context, input_amax, "the input's amax"));
  const Tensor saved = attach_saved_input(context, recipe, save_input, layers[0]);

  if (activation) {
    fused::gated_mlp_forward(context, recipe, parse_activation(*activation), layers);
  } else {
    linear_forward(context, recipe, layers);
  }
  return {outputs, saved, amaxes};
}

// Absent for a tensor without elements, which asks for no gradient.
Matrix gradient_view(const TorchContext& context, const Tensor& tensor, int64_t rows,
                     int64_t cols) {
  if (tensor.numel() == 0) return {};
  const Matrix view = float_view(context, tensor, "a gradient");
  require(view.rows == rows && view.cols == cols && tensor.is_contiguous(),
          "a gradient must be contiguous, of shape (", rows, ", ", cols, ")");
  return view;
}

// `signals` has a tensor for each layer: its output's gradient, or for gate and up the output.
// `input` and `weights` are as for linear_backward; with an `epsilon`, X is the norm of `input`.
// Returns dX, which has no columns unless `of_input`, and fills the other gradients.
Tensor backward(Tensors signals, OptionalTensor input, const OptionalTensor& norm_weight,
                std::optional<double> epsilon, double offset, OptionalTensors weights,
                const OptionalTensors& weight_scales, const Tensors& amaxes, const Tensors& states,
                const std::string& text, const std::optional<std::string>& activation,
                int64_t in_features, ScalarType input_dtype, bool of_input,
                const Tensors& grad_weights, const Tensors& grad_biases) {
  const size_t count = signals.size();
  require(count > 0 && weights.size() == count && weight_scales.size() == count &&
              amaxes.size() == count && grad_weights.size() == count && grad_biases.size() == count,
          "each of one or more layers needs an entry in every list");
  const TorchContext context(signals[0]);
  const Recipe recipe = parse_recipe(text);

  std::vector<LinearBackward> layers(count);
  std::vector<Matrix> views;
  bool wants_input = false;
  bool wants_any = of_input;
  for (size_t i = 0; i < count; ++i) {
    const Matrix dy = views.emplace_back(tokens_view(context, signals[i], "an output gradient"));
    require(dy.rows == views[0].rows, "the layers' gradients must have one number of tokens");
    const bool down = activation && i > 0 && i + 1 == count;
    const int64_t features = down ? views[0].cols / (count == 2 ? 2 : 1) : in_features;
    require(amaxes[i].numel() >= saved_amax_count(recipe, true) &&
                amaxes[i].numel() <= saved_amax_count(recipe, false),
            "each layer needs the amaxes that its forward pass returned");
    LinearBackward& layer = layers[i];
    layer = {.grad_output = dy,
             .state = state_view(context, states, i),
             .saved_amax = floats(context, amaxes[i]),
             .wgrad = {.out = gradient_view(context, grad_weights[i], dy.cols, features)},
             .grad_bias = gradient_view(context, grad_biases[i], 1, dy.cols)};
    layer.index = i;
    if (down ? wants_any : of_input) {
      OptionalTensor& weight = weights[i];
      if (!weight) refuse("the input's gradient needs the weight");
      layer.dgrad.operand = transposed_operand(context, *weight, weight_scales[i], dy.cols,
                                               features, recipe.weight, "the weight");
    }
    wants_input = wants_input || (!down && layer.wgrad);
    wants_any = wants_any || layer.wgrad || layer.grad_bias;
  }

  const int64_t tokens = views[0].rows;
  fused::SavedInput saved{.dtype = float_dtype(input_dtype, "the input's dtype")};
  if (wants_input) {
    if (!input) refuse("a weight's gradient needs the input");
    saved.input_t =
        transposed_operand(context, *input, {}, tokens, in_features, recipe.input, "the input");
    if (epsilon) saved.norm = norm_of(context, norm_weight, *epsilon, offset);
  }
  const Result grad_input =
      new_result(context, with_last_size(signals[0], of_input ? in_features : 0), saved.dtype);
  layers[0].dgrad.out = grad_input.view;

  if (activation) {
    fused::gated_mlp_backward(context, recipe, parse_activation(*activation), layers,
                              std::span(views).first(count - 1), saved);
  } else {
    fused::projections_backward(context, recipe, layers, saved);
  }
  return grad_input.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "rms_norm_forward(Tensor input, Tensor? weight, float epsilon, float offset, "
      "ScalarType dtype, str? recipe) -> (Tensor, Tensor)");
  library.def(
      "rms_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, float epsilon, "
      "float offset, bool of_input, bool of_weight) -> (Tensor, Tensor)");
  library.def("gate_forward(Tensor projected, str activation) -> Tensor");
  library.def("gate_backward(Tensor grad_output, Tensor projected, str activation) -> Tensor");
  library.def(
      "fused_forward(Tensor input, Tensor? input_amax, Tensor[] weights, Tensor?[] weight_scales, "
      "Tensor?[] biases, Tensor[] states, str recipe, SymInt[] out_features, str? activation, "
      "ScalarType dtype, bool save_input) -> (Tensor[], Tensor, Tensor[])");
  library.def(
      "fused_backward(Tensor[] signals, Tensor? input, Tensor? norm_weight, float? epsilon, "
      "float offset, Tensor?[] weights, Tensor?[] weight_scales, Tensor[] amaxes, "
      "Tensor(a!)[] states, str recipe, str? activation, SymInt in_features, "
      "ScalarType input_dtype, bool of_input, Tensor(b!)[] grad_weights, "
      "Tensor(c!)[] grad_biases) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("rms_norm_forward", TORCH_BOX(&norm_forward));
  library.impl("rms_norm_backward", TORCH_BOX(&norm_backward));
  library.impl("gate_forward", TORCH_BOX(&gate_forward));
  library.impl("gate_backward", TORCH_BOX(&gate_backward));
  library.impl("fused_forward", TORCH_BOX(&forward));
  library.impl("fused_backward", TORCH_BOX(&backward));
}

}  // namespace ottava::binding
