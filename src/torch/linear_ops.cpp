// A layer's forward and backward, one operator each. A result that is not asked for is empty.
#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"
#include "ottava/linear.h"
#include "results.h"

namespace ottava::binding {
namespace {

// Returns the output, X^T as an operand buffer, and the amaxes that backward takes.
std::tuple<Tensor, Tensor, Tensor> forward(Tensor input, const Tensor& weight,
                                           const OptionalTensor& weight_scales,
                                           const OptionalTensor& bias, const OptionalTensor& state,
                                           const std::string& text, int64_t out_features,
                                           ScalarType dtype, bool save_input) {
  const TorchContext context(input);
  const Recipe recipe = parse_recipe(text);
  require(input.dim() > 0, "a linear layer's input needs at least one axis");
  LinearForward layer{.input = rows_view(context, input, "the input"),
                      .bias = optional_view(context, bias, "the bias"),
                      .state = optional_view(context, state, "the scale state")};
  const int64_t features = layer.input.values.cols;
  if (weight.dim() == 2) {
    require(weight.size(1) == features, "the input has ", features,
            " features, but the layer takes ", weight.size(1));
  }
  layer.weight = operand_of(context, weight, weight_scales, out_features, features, recipe.weight,
                            "the weight");

  const Result output =
      new_result(context, with_last_size(input, out_features), float_dtype(dtype, "dtype"));
  layer.output = output.view;
  const Tensor saved = attach_saved_input(context, recipe, save_input, layer);
  const Tensor amax = attach_saved_amax(context, recipe, layer);

  linear_forward(context, recipe, layer);
  return {output.tensor, saved, amax};
}

// A floating `input` or `weight` is X or W itself; in FP8 they are X^T and W^T.
// Each gradient is computed if its dtype is given.
std::tuple<Tensor, Tensor, Tensor> backward(
    Tensor grad_output, const OptionalTensor& input, const OptionalTensor& input_scales,
    const OptionalTensor& weight, const OptionalTensor& weight_scales, const OptionalTensor& amax,
    const OptionalTensor& state, const std::string& text, int64_t in_features,
    std::optional<ScalarType> input_dtype, std::optional<ScalarType> weight_dtype,
    std::optional<ScalarType> bias_dtype) {
  const TorchContext context(grad_output);
  const Recipe recipe = parse_recipe(text);
  require(grad_output.dim() > 0, "the output gradient needs at least one axis");
  LinearBackward layer{.grad_output = rows_view(context, grad_output, "the output gradient"),
                       .state = optional_view(context, state, "the scale state")};
  const int64_t tokens = layer.grad_output.values.rows;
  const int64_t out_features = layer.grad_output.values.cols;
  if (amax) layer.saved_amax = floats(context, *amax);

  Tensor weight_data = weight.value_or(grad_output);
  if (input_dtype) {
    require(weight.has_value(), "the input's gradient needs the weight");
    layer.dgrad.operand = transposed_operand(context, weight_data, weight_scales, out_features,
                                             in_features, recipe.weight, "the weight");
  }
  Tensor input_data = input.value_or(grad_output);
  if (weight_dtype) {
    require(input.has_value(), "the weight's gradient needs the input");
    layer.wgrad.operand = transposed_operand(context, input_data, input_scales, tokens, in_features,
                                             recipe.input, "the input");
  }

  const Result dx = new_gradient(context, with_last_size(grad_output, in_features), input_dtype);
  const Result dw = new_gradient(context, {out_features, in_features}, weight_dtype);
  const Result db = new_gradient(context, {out_features}, bias_dtype);
  layer.dgrad.out = dx.view;
  layer.wgrad.out = dw.view;
  layer.grad_bias = db.view;

  linear_backward(context, recipe, layer);
  return {dx.tensor, dw.tensor, db.tensor};
}

void advance(const std::vector<Tensor>& states, const std::vector<std::string>& recipes) {
  require(states.size() == recipes.size(), "each scale state needs its recipe");
  if (states.empty()) return;
  const TorchContext context(states.front());
  std::vector<History> histories;
  for (size_t layer = 0; layer < states.size(); ++layer) {
    const Recipe recipe = parse_recipe(recipes[layer]);
    require(recipe.is_delayed(), "only a delayed recipe has a scale state");
    const Matrix state = float_view(context, states[layer], "a scale state");
    for (const Role role : {kInput, kWeight, kGradOutput}) {
      histories.push_back({history_state(recipe, state, role), recipe.history});
    }
  }
  advance_histories(context, histories);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "linear_forward(Tensor input, Tensor weight, Tensor? weight_scales, Tensor? bias, "
      "Tensor? state, str recipe, SymInt out_features, ScalarType dtype, bool save_input) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "linear_backward(Tensor grad_output, Tensor? input, Tensor? input_scales, Tensor? weight, "
      "Tensor? weight_scales, Tensor? amax, Tensor(a!)? state, str recipe, SymInt in_features, "
      "ScalarType? input_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype) "
      "-> (Tensor, Tensor, Tensor)");
  library.def("advance_histories(Tensor(a!)[] states, str[] recipes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("linear_forward", TORCH_BOX(&forward));
  library.impl("linear_backward", TORCH_BOX(&backward));
  library.impl("advance_histories", TORCH_BOX(&advance));
}

}  // namespace ottava::binding
