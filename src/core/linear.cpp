// Which casts and products a layer needs.
#include "ottava/linear.h"

#include "ottava/cast.h"
#include "ottava/error.h"

namespace ottava {
namespace {

bool is_delayed(const std::optional<CastSpec>& spec) {
  return spec && spec->scaling.rule == ScaleRule::kDelayed;
}

Matrix scalar(float* value) { return Matrix::dense(value, DType::kF32, 1, 1); }

// A delayed cast starts from its history, and measures the tensor itself.
Matrix measured(const std::optional<CastSpec>& spec, const Matrix& amax) {
  return is_delayed(spec) ? Matrix{} : amax;
}

float* saved_amax_of(Role role, const Recipe& recipe, std::span<float> saved) {
  const size_t input_slots = is_delayed(recipe.input) ? 1 : 0;
  if (role == kInput) return input_slots == 1 && !saved.empty() ? saved.data() : nullptr;
  return saved.size() > input_slots ? &saved[input_slots] : nullptr;
}

// An operand of a product, with the memory of its cast if it needed one.
struct Prepared {
  ScratchOperand storage;
  Operand operand;
};

Prepared prepare(const Context& context, const Operand& source, const std::optional<CastSpec>& spec,
                 const CastOptions& options) {
  if (source.is_fp8 || !spec) return {{}, source};
  const ScratchOperand storage(context, source.rows(), source.cols(), *spec);
  cast(context, source.dense, *spec, storage, {}, options);
  return {storage, storage};
}

void multiply(const Context& context, const Multiply& product, const Operand& a, const Operand& b,
              const Matrix& out, const ProductOptions& options) {
  if (product) return product(a, b, out, options);
  matmul(context, a, b, out, options);
}

// Only backward records amaxes, so evaluation and recomputation leave the state alone.
void record_forward_amaxes(const Context& context, const Recipe& recipe,
                           const LinearBackward& layer) {
  for (const Role role : {kInput, kWeight}) {
    float* amax = saved_amax_of(role, recipe, layer.saved_amax);
    if (amax == nullptr || !is_delayed(recipe.cast_of(role))) continue;
    float* observed = history_state(recipe, layer.state, role) + History::kObserved;
    context.run(AmaxJob{.input = scalar(amax), .first = {scalar(observed)}, .accumulate = true});
  }
}

}  // namespace

int64_t saved_amax_count(const Recipe& recipe, bool weight_is_cast) {
  const bool weight = !weight_is_cast && recipe.weight && recipe.weight->block.is_whole() &&
                      recipe.weight->scaling.needs_amax();
  return (is_delayed(recipe.input) ? 1 : 0) + (weight ? 1 : 0);
}

bool saves_fp8_input(const Recipe& recipe) {
  return recipe.input && !recipe.high_precision_weight_grad;
}

float* history_state(const Recipe& recipe, const Matrix& state, Role role) {
  if (!recipe.is_delayed()) return nullptr;
  const int64_t cols = History::kEntries + recipe.history.length;
  require(state && state.dtype == DType::kF32 && state.rows == kRoleCount && state.cols == cols &&
              state.col_stride == 1 && state.row_stride >= cols,
          "this delayed recipe needs a contiguous float32 state of shape (3, ", cols, ")");
  return state.at<float>(role, 0);
}

CastOptions input_options(const Recipe& recipe, const LinearForward& layer) {
  return {.basis = measured(recipe.input, layer.input_amax),
          .history = history_state(recipe, layer.state, kInput),
          .amax = saved_amax_of(kInput, recipe, layer.saved_amax),
          .role = kInput,
          .layer = layer.index};
}

CastOptions grad_output_options(const Recipe& recipe, const LinearBackward& layer) {
  const std::optional<CastSpec>& spec = recipe.grad_output;
  float* history = history_state(recipe, layer.state, kGradOutput);
  return {.basis = measured(spec, layer.grad_output_amax),
          .basis_t = measured(spec, layer.grad_output_amax_t),
          .history = history,
          .amax = is_delayed(spec) ? history + History::kObserved : nullptr,
          .accumulate_amax = true,
          .column_sums = layer.grad_bias,
          .role = kGradOutput,
          .layer = layer.index};
}

void linear_forward(const Context& context, const Recipe& recipe, const LinearForward& layer) {
  linear_forward(context, recipe, std::span(&layer, 1));
}

void linear_forward(const Context& context, const Recipe& recipe,
                    std::span<const LinearForward> layers) {
  require(!layers.empty(), "an input needs a layer to take it");
  const LinearForward& first = layers.front();
  const Matrix& x = first.input;
  for (const LinearForward& layer : layers) {
    require(layer.product || x.cols == layer.weight.cols(), "the input has ", x.cols,
            " features, but the layer takes ", layer.weight.cols());
    require(!layer.weight.is_fp8 || !is_delayed(recipe.weight),
            "a weight under delayed scaling must be cast by its layer");
  }
  require(!first.saved_input || saves_fp8_input(recipe), "this recipe saves no FP8 input");

  Prepared input{{}, x};
  float* input_amax = saved_amax_of(kInput, recipe, first.saved_amax);
  if (first.cast_input) {
    input.operand = first.cast_input;
  } else if (recipe.input) {
    input.storage = {context, x.rows, x.cols, *recipe.input};
    input.operand = input.storage;
    cast(context, x, *recipe.input, input.storage, first.saved_input, input_options(recipe, first));
  }

  for (const LinearForward& layer : layers) {
    float* own_amax = saved_amax_of(kInput, recipe, layer.saved_amax);
    if (own_amax != nullptr && own_amax != input_amax) {
      context.run(CopyJob{.from = scalar(input_amax), .to = scalar(own_amax)});
    }
    const Prepared weight = prepare(context, layer.weight, recipe.weight,
                                    {.history = history_state(recipe, layer.state, kWeight),
                                     .amax = saved_amax_of(kWeight, recipe, layer.saved_amax),
                                     .role = kWeight,
                                     .layer = layer.index});
    multiply(context, layer.product, input.operand, weight.operand, layer.output,
             {.bias = layer.bias,
              .fast = true,
              .precision = layer.output.dtype,
              .product = Product::kOutput,
              .layer = layer.index});
  }
}

void linear_backward(const Context& context, const Recipe& recipe, const LinearBackward& layer) {
  linear_backward_weight(context, layer, linear_backward_input(context, recipe, layer));
}

ScratchOperand linear_backward_input(const Context& context, const Recipe& recipe,
                                     const LinearBackward& layer) {
  const Matrix& dy = layer.grad_output;
  const std::optional<CastSpec>& spec = recipe.grad_output;
  const bool cast_for_dx = spec && layer.grad_input;
  const bool cast_for_dw = spec && layer.grad_weight && !recipe.high_precision_weight_grad;
  record_forward_amaxes(context, recipe, layer);

  ScratchOperand codes;
  ScratchOperand codes_t;
  if (layer.cast_grad_output || layer.cast_grad_output_t) {
    static_cast<Quantized&>(codes) = layer.cast_grad_output;
    static_cast<Quantized&>(codes_t) = layer.cast_grad_output_t;
  } else if (cast_for_dx || cast_for_dw || layer.grad_bias) {
    if (cast_for_dx) codes = {context, dy.rows, dy.cols, *spec};
    if (cast_for_dw) codes_t = {context, dy.cols, dy.rows, *spec};
    cast(context, dy, spec.value_or(CastSpec{}), codes, codes_t,
         grad_output_options(recipe, layer));
  }

  if (layer.grad_input) {
    const auto weight_spec = recipe.weight ? recipe.weight->of_transpose() : recipe.weight;
    const Prepared weight_t =
        prepare(context, layer.weight_t, weight_spec,
                {.basis = scalar(is_delayed(recipe.weight)
                                     ? nullptr
                                     : saved_amax_of(kWeight, recipe, layer.saved_amax)),
                 .history = history_state(recipe, layer.state, kWeight),
                 .role = kWeight,
                 .layer = layer.index});
    multiply(context, layer.grad_input_product, cast_for_dx ? Operand(codes) : Operand(dy),
             weight_t.operand, layer.grad_input,
             {.accumulate = layer.accumulate_grad_input,
              .precision = dy.dtype,
              .product = Product::kGradInput,
              .layer = layer.index});
  }
  return codes_t;
}

void linear_backward_weight(const Context& context, const LinearBackward& layer,
                            const Quantized& grad_output_t) {
  if (!layer.grad_weight) return;
  const Matrix& dy = layer.grad_output;
  multiply(context, layer.grad_weight_product,
           grad_output_t ? Operand(grad_output_t) : Operand(dy.t()), layer.input_t,
           layer.grad_weight,
           {.accumulate = layer.accumulate_grad_weight,
            .precision = dy.dtype,
            .product = Product::kGradWeight,
            .layer = layer.index});
}

void advance_histories(const Context& context, std::span<const History> histories) {
  if (!histories.empty()) context.run(AdvanceJob{histories});
}

}  // namespace ottava
