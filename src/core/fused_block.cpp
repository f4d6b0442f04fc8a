// The order of a fused block's kernels, casts and products.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "gate_cast.h"
#include "ottava/error.h"
#include "ottava/fused/block.h"
#include "ottava/fused/jobs.h"

namespace ottava::fused {
namespace {

constexpr Block kRow{1, Block::kWhole};

Matrix slice_cols(const Matrix& matrix, int64_t first, int64_t count) {
  return matrix ? matrix.t().slice_rows(first, count).t() : matrix;
}

enum Layouts : uint8_t { kNeither = 0, kDirect = 1, kTransposed = 2, kBoth = 3 };

// A matrix that a kernel is about to write, with zeroed amaxes for the layouts it will be cast to.
struct Intermediate : Measured {
  Intermediate(const Context& context, DType dtype, int64_t rows, int64_t cols,
               const std::optional<CastSpec>& spec, Layouts layouts)
      : storage(context, dtype, rows, cols), whole(spec && spec->block.is_whole()) {
    values = storage;
    if (!values || layouts == kNeither || !wants_amax(spec)) return;
    const int64_t down = whole ? 1 : (layouts & kDirect) != 0 ? rows : 0;
    const int64_t across = whole || (layouts & kTransposed) == 0 ? 0 : cols;
    amaxes = {context, DType::kF32, 1, down + across};
    context.run(CopyJob{.to = amaxes});
    amax = slice_cols(amaxes, 0, down).t();
    column_amax = slice_cols(amaxes, down, across);
  }

  [[nodiscard]] Matrix amax_t() const { return whole ? amax : column_amax.t(); }

  [[nodiscard]] Measured columns(int64_t first, int64_t count) const {
    return {slice_cols(values, first, count), amax, slice_cols(column_amax, first, count)};
  }

  ScratchMatrix storage;
  ScratchMatrix amaxes;
  bool whole;
};

// X^T as dW takes it, with the memory behind it.
struct WeightGradInput {
  Operand operand;
  Buffer memory;
};

WeightGradInput for_weight_grad(const Context& context, const Recipe& recipe, const Matrix& state,
                                const ScratchMatrix& input, const Matrix& amax_t) {
  if (!recipe.input || !saves_fp8_input(recipe)) return {input.t(), input.buffer};
  const ScratchOperand codes_t(context, input.cols, input.rows, *recipe.input);
  cast(context, input, *recipe.input, {}, codes_t,
       {.basis_t = amax_t, .history = history_state(recipe, state, kInput), .role = kInput});
  return {codes_t, codes_t.buffer};
}

WeightGradInput restore(const Context& context, const Recipe& recipe, const Matrix& state,
                        const SavedInput& saved) {
  if (!saved.norm) return {saved.input_t};
  require(!saved.input_t.is_fp8, "a norm is recomputed from its unquantised input");
  const Matrix source = saved.input_t.dense.t();
  const bool whole = saves_fp8_input(recipe) && recipe.input && recipe.input->block.is_whole();
  const Intermediate input(context, saved.dtype, source.rows, source.cols, recipe.input,
                           whole ? kTransposed : kNeither);
  rms_norm(context, *saved.norm, source, input.values, input.amax);
  return for_weight_grad(context, recipe, state, input.storage, input.amax_t());
}

bool wants_weight_grad(const LinearBackward& layer) { return static_cast<bool>(layer.grad_weight); }

GateJob gate_job(Activation activation, std::span<const Matrix> projected) {
  require(projected.size() == 1 || projected.size() == 2,
          "a gated MLP has two or three layers, not ", projected.size() + 1);
  GateJob job{activation, projected.front(), projected.back()};
  if (projected.size() == 1) {
    const int64_t width = job.gate.cols / 2;
    require(job.gate.cols == 2 * width, "a merged gate and up layer needs an even width");
    job.up = slice_cols(job.up, width, width);
    job.gate.cols = job.up.cols = width;
  }
  require(job.gate.rows == job.up.rows && job.gate.cols == job.up.cols &&
              job.gate.dtype == job.up.dtype && job.gate.has_contiguous_rows() &&
              job.up.has_contiguous_rows(),
          "the gate and up outputs must be row-major, of one shape and dtype");
  return job;
}

// Down's backward pass and the gate's, which gives the projections their dY in FP8. Returns the
// memory of those.
std::vector<ScratchOperand> backward_through_cast_gate(const Context& context, const Recipe& recipe,
                                                       GateJob job, LinearBackward down,
                                                       std::span<LinearBackward> projections) {
  const int64_t tokens = job.gate.rows;
  const ScratchMatrix grad_hidden(context, job.gate.dtype, tokens, job.gate.cols);
  job.hidden.values = down.grad_input = grad_hidden;
  const ScratchOperand grad_output_t = linear_backward_input(context, recipe, down);

  std::vector<ScratchOperand> memory;
  std::vector<GateResult> gradients;
  const CastSpec spec = recipe.grad_output.value_or(CastSpec{});
  const int64_t cols = job.gate.cols * (projections.size() == 1 ? 2 : 1);
  for (LinearBackward& layer : projections) {
    layer.grad_output = Matrix::dense(nullptr, job.gate.dtype, tokens, cols);
    if (projections.front().grad_input) {
      layer.cast_grad_output = memory.emplace_back(context, tokens, cols, spec);
    }
    if (layer.grad_weight)
      layer.cast_grad_output_t = memory.emplace_back(context, cols, tokens, spec);
    gradients.push_back({spec, layer.cast_grad_output, layer.cast_grad_output_t,
                         grad_output_options(recipe, layer)});
  }

  const CastSpec input = recipe.input.value_or(CastSpec{});
  ScratchOperand hidden_t;
  if (down.grad_weight) hidden_t = {context, job.gate.cols, tokens, input};
  const CastOptions options{
      .history = history_state(recipe, down.state, kInput), .role = kInput, .layer = down.index};
  gate_and_cast(context, job, {input, {}, hidden_t, options}, gradients);
  down.input_t = hidden_t;
  linear_backward_weight(context, down, grad_output_t);
  return memory;
}

bool is_like(const Matrix& matrix, const Matrix& model) {
  return matrix.rows == model.rows && matrix.cols == model.cols && matrix.dtype == model.dtype &&
         (!matrix || matrix.has_contiguous_rows());
}

}  // namespace

bool wants_amax(const std::optional<CastSpec>& spec) {
  return spec && spec->scaling.needs_amax() && spec->scaling.rule != ScaleRule::kDelayed &&
         (spec->block.is_whole() || spec->block == kRow);
}

void projections_backward(const Context& context, const Recipe& recipe,
                          std::span<const LinearBackward> layers, const SavedInput& saved) {
  require(!layers.empty(), "an input needs a layer to take it");
  const LinearBackward& first = layers.front();
  WeightGradInput input_t;
  if (std::ranges::any_of(layers, wants_weight_grad)) {
    input_t = restore(context, recipe, first.state, saved);
  }
  bool accumulate = first.accumulate_grad_input;
  for (LinearBackward layer : layers) {
    layer.input_t = input_t.operand;
    layer.grad_input = first.grad_input;
    layer.accumulate_grad_input = std::exchange(accumulate, true);
    linear_backward(context, recipe, layer);
  }
}

void gate_forward(const Context& context, Activation activation, const Matrix& projected,
                  const Matrix& hidden) {
  const ScratchMatrix input = with_contiguous_rows(context, projected);
  GateJob job = gate_job(activation, std::array<Matrix, 1>{input});
  require(is_like(hidden, job.gate),
          "the gate's output must be row-major, and like half its input");
  job.hidden.values = hidden;
  if (job.gate) context.run(job);
}

void gate_backward(const Context& context, Activation activation, const Matrix& projected,
                   const Matrix& grad_hidden, const Matrix& grad_projected) {
  const ScratchMatrix input = with_contiguous_rows(context, projected);
  const ScratchMatrix signal = with_contiguous_rows(context, grad_hidden);
  GateJob job = gate_job(activation, std::array<Matrix, 1>{input});
  require(is_like(signal, job.gate) && is_like(grad_projected, projected),
          "the gate's gradients must have the shapes and dtype of its output and input");
  job.hidden.values = signal;
  job.grad_gate.values = slice_cols(grad_projected, 0, signal.cols);
  job.grad_up.values = slice_cols(grad_projected, signal.cols, signal.cols);
  job.recompute = false;
  if (job.gate) context.run(job);
}

void gated_mlp_forward(const Context& context, const Recipe& recipe, Activation activation,
                       std::span<const LinearForward> layers) {
  require(!layers.empty(), "a gated MLP has two or three layers, not 0");
  const auto projections = layers.first(layers.size() - 1);
  std::vector<Matrix> projected;
  for (const LinearForward& layer : projections) projected.push_back(layer.output);
  GateJob job = gate_job(activation, projected);
  linear_forward(context, recipe, projections);

  LinearForward down = layers.back();
  // Where it must measure first, the kernel that casts saves no bytes here, and computes twice.
  if (recipe.input && !wants_amax(recipe.input) && casts_in_gate(context, recipe.input, job)) {
    const ScratchOperand codes(context, job.gate.rows, job.gate.cols, *recipe.input);
    down.input = Matrix::dense(nullptr, job.gate.dtype, job.gate.rows, job.gate.cols);
    down.cast_input = codes;
    gate_and_cast(context, job,
                  {*recipe.input, codes, down.saved_input, input_options(recipe, down)});
    return linear_forward(context, recipe, down);
  }
  const Intermediate hidden(context, job.gate.dtype, job.gate.rows, job.gate.cols, recipe.input,
                            kDirect);
  job.hidden = hidden.columns(0, job.gate.cols);
  if (job.gate) context.run(job);
  down.input = hidden.values;
  down.input_amax = hidden.amax;
  linear_forward(context, recipe, down);
}

void gated_mlp_backward(const Context& context, const Recipe& recipe, Activation activation,
                        std::span<const LinearBackward> layers, std::span<const Matrix> projected,
                        const SavedInput& saved) {
  GateJob job = gate_job(activation, projected);
  require(layers.size() == projected.size() + 1, "each layer but down needs its output");
  const int64_t tokens = job.gate.rows;
  const int64_t width = job.gate.cols;
  std::vector<LinearBackward> projections(layers.begin(), layers.end() - 1);
  const bool upstream =
      projections.front().grad_input || std::ranges::any_of(projections, [](const auto& layer) {
        return layer.grad_weight || layer.grad_bias;
      });

  if (upstream && !recipe.high_precision_weight_grad && casts_in_gate(context, recipe.input, job) &&
      casts_in_gate(context, recipe.grad_output, job) &&
      std::ranges::none_of(projections, [](const auto& layer) { return !!layer.grad_bias; })) {
    const auto memory =
        backward_through_cast_gate(context, recipe, job, layers.back(), projections);
    return projections_backward(context, recipe, projections, saved);
  }

  std::vector<Intermediate> gradients;
  if (upstream) {
    gradients.reserve(projected.size());
    for (size_t i = 0; i < projected.size(); ++i) {
      const Intermediate& gradient = gradients.emplace_back(
          context, job.gate.dtype, tokens, projected[i].cols, recipe.grad_output, kBoth);
      projections[i].grad_output = gradient.values;
      projections[i].grad_output_amax = gradient.amax;
      projections[i].grad_output_amax_t = gradient.amax_t();
    }
    job.grad_gate = gradients.front().columns(0, width);
    job.grad_up = gradients.back().columns(projected.back().cols - width, width);
  }

  {
    // One pass turns down's dX into the gate's and up's dY, and into down's X, in its place.
    LinearBackward down = layers.back();
    job.recompute = wants_weight_grad(down);
    const Intermediate hidden(context, job.gate.dtype, tokens, width, recipe.input,
                              job.recompute && saves_fp8_input(recipe) ? kTransposed : kNeither);
    job.hidden = hidden.columns(0, width);
    down.grad_input = upstream ? hidden.values : Matrix{};
    const ScratchOperand grad_output_t = linear_backward_input(context, recipe, down);
    if (job.gate && (upstream || job.recompute)) context.run(job);
    if (job.recompute) {
      const WeightGradInput hidden_t =
          for_weight_grad(context, recipe, down.state, hidden.storage, hidden.amax_t());
      down.input_t = hidden_t.operand;
      linear_backward_weight(context, down, grad_output_t);
    }
  }
  if (upstream) projections_backward(context, recipe, projections, saved);
}

}  // namespace ottava::fused
