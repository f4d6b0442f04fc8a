// A layer's two passes: which steps they take, and the amaxes that forward saves for backward.
#include "ottava/linear.h"
#include "core/linear/parts.h"
#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"

namespace ottava {

namespace {

Matrix scalar(float* value) { return Matrix::dense(value, DType::kF32, 1, 1); }

// Where `saved` holds the amax of X or of W, or null if it has none; see saved_amax_count.
float* saved_amax_of(Role role, const Recipe& recipe, std::span<float> saved) {
  const size_t for_input = recipe.is_delayed(kInput) ? 1 : 0;
  if (role == kInput) return for_input == 1 && !saved.empty() ? saved.data() : nullptr;
  return saved.size() > for_input ? &saved[for_input] : nullptr;
}

// Only backward records amaxes, so evaluation and recomputation leave the state alone.
void record_forward_amaxes(const Context& context, const Recipe& recipe,
                           const LinearBackward& layer) {
  for (const Role role : {kInput, kWeight}) {
    float* amax = saved_amax_of(role, recipe, layer.saved_amax);
    if (amax == nullptr || !recipe.is_delayed(role)) continue;
    float* observed = history_state(recipe, layer.state, role) + History::kObserved;
    context.run(AmaxJob{.input = scalar(amax), .first = {scalar(observed)}, .accumulate = true});
  }
}

// W for fprop. Its cast saves the amax.
OwnedOperand fprop_weight(const Context& context, const Recipe& recipe,
                          const LinearForward& layer) {
  if (layer.weight.is_fp8) return {layer.weight};
  const CastRequest request{.direct = true,
                            .options = {.amax = saved_amax_of(kWeight, recipe, layer.saved_amax)}};
  return cast_operands(context, {recipe, layer.state, layer.index}, kWeight, layer.weight.dense,
                       request)
      .direct;
}

// W^T for dgrad. Its cast reuses that amax, and rounds under the transpose of W's dither.
OwnedOperand dgrad_weight(const Context& context, Recipe recipe, const LinearBackward& layer) {
  const Operand& weight_t = layer.dgrad.operand;
  if (weight_t.is_fp8) return {weight_t};
  if (recipe.weight) recipe.weight = recipe.weight->of_transpose();
  const Matrix amax = scalar(saved_amax_of(kWeight, recipe, layer.saved_amax));
  return cast_operands(context, {recipe, layer.state, layer.index}, kWeight,
                       CastSource::measured(weight_t.dense, amax), {.direct = true})
      .direct;
}

void run_gradient(const Context& context, GemmRole role, const LinearBackward& layer,
                  const Operand& a, const Operand& b) {
  const GradientGemm& gradient = role == GemmRole::kDgrad ? layer.dgrad : layer.wgrad;
  const GemmOptions options{.epilogue = {.accumulate = gradient.accumulate},
                            .precision = layer.grad_output.values.dtype,
                            .layer = layer.index};
  run_gemm_role(context, role, a, b, gradient.out, options, gradient.gemm);
}

}  // namespace

int64_t saved_amax_count(const Recipe& recipe, bool weight_is_cast) {
  const bool weight = !weight_is_cast && recipe.weight && recipe.weight->block.is_whole() &&
                      recipe.weight->scaling.needs_amax();
  return (recipe.is_delayed(kInput) ? 1 : 0) + (weight ? 1 : 0);
}

bool saves_fp8_input(const Recipe& recipe) {
  return recipe.input && !recipe.high_precision_weight_grad;
}

CastOptions input_options(const Recipe& recipe, const LinearForward& layer) {
  return role_options({recipe, layer.state, layer.index}, kInput,
                      {.amax = saved_amax_of(kInput, recipe, layer.saved_amax)});
}

CastOptions grad_output_options(const Recipe& recipe, const LinearBackward& layer) {
  CastOptions options{.accumulate_amax = true, .column_sums = layer.grad_bias};
  if (recipe.is_delayed(kGradOutput)) {
    options.amax = history_state(recipe, layer.state, kGradOutput) + History::kObserved;
  }
  return role_options({recipe, layer.state, layer.index}, kGradOutput, options);
}

void linear_forward(const Context& context, const Recipe& recipe, const LinearForward& layer) {
  linear_forward(context, recipe, std::span(&layer, 1));
}

void linear_forward(const Context& context, const Recipe& recipe,
                    std::span<const LinearForward> layers) {
  require(!layers.empty(), "an input needs a layer to take it");
  const LinearForward& first = layers.front();
  const int64_t features = first.input.values.cols;
  for (const LinearForward& layer : layers) {
    require(layer.gemm || features == layer.weight.cols(), "the input has ", features,
            " features, but the layer takes ", layer.weight.cols());
    require(!layer.weight.is_fp8 || !recipe.is_delayed(kWeight),
            "a weight under delayed scaling must be cast by its layer");
    history_state(recipe, layer.state, kWeight);  // refuses a state that does not fit
  }
  require(!first.saved_input || saves_fp8_input(recipe), "this recipe saves no FP8 input");

  const CastRequest request{
      .direct = true, .saved_t = first.saved_input, .options = input_options(recipe, first)};
  const OwnedOperand input =
      cast_operands(context, {recipe, first.state, first.index}, kInput, first.input, request)
          .direct;

  for (const LinearForward& layer : layers) {
    // X was cast once, but each layer's backward pass records its amax in a history of its own.
    float* own_amax = saved_amax_of(kInput, recipe, layer.saved_amax);
    if (own_amax != nullptr && own_amax != request.options.amax) {
      context.run(CopyJob{.from = scalar(request.options.amax), .to = scalar(own_amax)});
    }
    const GemmOptions options{
        .epilogue = {.bias = layer.bias}, .precision = layer.output.dtype, .layer = layer.index};
    run_gemm_role(context, GemmRole::kFprop, input, fprop_weight(context, recipe, layer),
                  layer.output, options, layer.gemm);
  }
}

void linear_backward(const Context& context, const Recipe& recipe, const LinearBackward& layer) {
  run_wgrad(context, layer, run_dgrad(context, recipe, layer));
}

OwnedOperand run_dgrad(const Context& context, const Recipe& recipe, const LinearBackward& layer) {
  record_forward_amaxes(context, recipe, layer);
  const CastRequest request{.direct = static_cast<bool>(layer.dgrad),
                            .transposed = layer.wgrad && !recipe.high_precision_weight_grad,
                            .options = grad_output_options(recipe, layer)};
  const CastResult dy = cast_operands(context, {recipe, layer.state, layer.index}, kGradOutput,
                                      layer.grad_output, request);
  if (layer.dgrad) {
    run_gradient(context, GemmRole::kDgrad, layer, dy.direct, dgrad_weight(context, recipe, layer));
  }
  return dy.transposed;
}

void run_wgrad(const Context& context, const LinearBackward& layer, const Operand& grad_output_t) {
  if (layer.wgrad)
    run_gradient(context, GemmRole::kWgrad, layer, grad_output_t, layer.wgrad.operand);
}

void advance_histories(const Context& context, std::span<const History> histories) {
  if (!histories.empty()) context.run(AdvanceJob{histories});
}

}  // namespace ottava
