// The order of a fused block's kernels, casts and GEMMs.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/fused/gate_cast.h"
#include "core/linear/parts.h"
#include "ottava/backend/error.h"
#include "ottava/backend/fused.h"
#include "ottava/backend/jobs.h"
#include "ottava/fused/block.h"

namespace ottava::fused {
namespace {

Matrix slice_cols(const Matrix& matrix, int64_t first, int64_t count) {
  return matrix ? matrix.t().slice_rows(first, count).t() : matrix;
}

enum Orientations : uint8_t { kNeither = 0, kDirect = 1, kTransposed = 2, kBoth = 3 };

// A matrix that a kernel is about to write, with zeroed amaxes for the casts that follow.
struct Intermediate : Measured {
  Intermediate(const Context& context, DType dtype, int64_t rows, int64_t cols,
               const std::optional<CastSpec>& spec, Orientations orientations)
      : storage(context, dtype, rows, cols), whole(spec && spec->block.is_whole()) {
    values = storage;
    if (!values || orientations == kNeither || !wants_amax(spec)) return;
    const int64_t down = whole ? 1 : (orientations & kDirect) != 0 ? rows : 0;
    const int64_t across = whole || (orientations & kTransposed) == 0 ? 0 : cols;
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

// X^T as wgrad takes it, from an X that backward has computed again.
OwnedOperand wgrad_input(const Context& context, const LayerScope& layer,
                         const Intermediate& input) {
  const CastSource source = CastSource::measured(input.values, {}, input.amax_t());
  OwnedOperand input_t =
      cast_operands(context, layer, kInput, source, {.transposed = saves_fp8_input(layer.recipe)})
          .transposed;
  if (!input_t.is_fp8) input_t.memory = input.storage.buffer;
  return input_t;
}

// The same from what forward saved, which is X^T itself or the input of the norm that made X.
OwnedOperand restore(const Context& context, const Recipe& recipe, const Matrix& state,
                     const SavedInput& saved) {
  if (!saved.norm) return {saved.input_t};
  require(!saved.input_t.is_fp8, "a norm is recomputed from its unquantised input");
  const Matrix source = saved.input_t.dense.t();
  const bool whole = saves_fp8_input(recipe) && recipe.input && recipe.input->block.is_whole();
  const Intermediate input(context, saved.dtype, source.rows, source.cols, recipe.input,
                           whole ? kTransposed : kNeither);
  rms_norm(context, *saved.norm, source, input.values, input.amax);
  return wgrad_input(context, {recipe, state}, input);
}

bool has_wgrad(const LinearBackward& layer) { return static_cast<bool>(layer.wgrad); }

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

// Runs down's backward pass and then the gate's, whose kernel writes each projection's dY in FP8.
// Returns the memory of those, which must outlive the projections' backward pass.
std::vector<ScratchOperand> backward_through_cast_gate(const Context& context, const Recipe& recipe,
                                                       GateJob job, LinearBackward down,
                                                       std::span<LinearBackward> projections) {
  const int64_t tokens = job.gate.rows;
  const ScratchMatrix grad_hidden(context, job.gate.dtype, tokens, job.gate.cols);
  job.hidden.values = down.dgrad.out = grad_hidden;
  const OwnedOperand grad_output_t = run_dgrad(context, recipe, down);

  std::vector<ScratchOperand> memory;
  std::vector<GateResult> gradients;
  const CastSpec spec = recipe.grad_output.value_or(CastSpec{});
  const int64_t cols = job.gate.cols * (projections.size() == 1 ? 2 : 1);
  for (LinearBackward& layer : projections) {
    Quantized codes;
    Quantized codes_t;
    if (projections.front().dgrad) codes = memory.emplace_back(context, tokens, cols, spec);
    if (layer.wgrad) codes_t = memory.emplace_back(context, cols, tokens, spec);
    layer.grad_output = CastSource::already_cast(
        Matrix::dense(nullptr, job.gate.dtype, tokens, cols), codes, codes_t);
    gradients.push_back({spec, codes, codes_t, grad_output_options(recipe, layer)});
  }

  const CastSpec input = recipe.input.value_or(CastSpec{});
  ScratchOperand hidden_t;
  if (down.wgrad) hidden_t = {context, job.gate.cols, tokens, input};
  const CastOptions options = role_options({recipe, down.state, down.index}, kInput);
  gate_and_cast(context, job, {input, {}, hidden_t, options}, gradients);
  down.wgrad.operand = hidden_t;
  run_wgrad(context, down, grad_output_t);
  return memory;
}

bool is_like(const Matrix& matrix, const Matrix& model) {
  return matrix.rows == model.rows && matrix.cols == model.cols && matrix.dtype == model.dtype &&
         (!matrix || matrix.has_contiguous_rows());
}

}  // namespace

bool wants_amax(const std::optional<CastSpec>& spec) {
  return spec && spec->scaling.needs_amax() && spec->scaling.rule != ScaleRule::kDelayed &&
         (spec->block.is_whole() || spec->block == kRowBlock);
}

void projections_backward(const Context& context, const Recipe& recipe,
                          std::span<const LinearBackward> layers, const SavedInput& saved) {
  require(!layers.empty(), "an input needs a layer to take it");
  const LinearBackward& first = layers.front();
  OwnedOperand input_t;
  if (std::ranges::any_of(layers, has_wgrad)) {
    input_t = restore(context, recipe, first.state, saved);
  }
  bool accumulate = first.dgrad.accumulate;
  for (LinearBackward layer : layers) {
    layer.wgrad.operand = input_t;
    layer.dgrad.out = first.dgrad.out;
    layer.dgrad.accumulate = std::exchange(accumulate, true);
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
  // The gate casts its own result only if the scale is known beforehand. Otherwise it would have to
  // run twice, and would move as many bytes as a plain gate and a cast.
  if (recipe.input && !wants_amax(recipe.input) && casts_in_gate(context, recipe.input, job)) {
    const ScratchOperand codes(context, job.gate.rows, job.gate.cols, *recipe.input);
    down.input = CastSource::already_cast(
        Matrix::dense(nullptr, job.gate.dtype, job.gate.rows, job.gate.cols), codes);
    gate_and_cast(context, job,
                  {*recipe.input, codes, down.saved_input, input_options(recipe, down)});
    return linear_forward(context, recipe, down);
  }
  const Intermediate hidden(context, job.gate.dtype, job.gate.rows, job.gate.cols, recipe.input,
                            kDirect);
  job.hidden = hidden.columns(0, job.gate.cols);
  if (job.gate) context.run(job);
  down.input = CastSource::measured(hidden.values, hidden.amax);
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
      projections.front().dgrad || std::ranges::any_of(projections, [](const auto& layer) {
        return layer.wgrad || layer.grad_bias;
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
      projections[i].grad_output =
          CastSource::measured(gradient.values, gradient.amax, gradient.amax_t());
    }
    job.grad_gate = gradients.front().columns(0, width);
    job.grad_up = gradients.back().columns(projected.back().cols - width, width);
  }

  {
    // One kernel reads down's dX and writes gate's and up's dY. It also computes down's X again,
    // over that dX.
    LinearBackward down = layers.back();
    job.recompute = has_wgrad(down);
    const Intermediate hidden(context, job.gate.dtype, tokens, width, recipe.input,
                              job.recompute && saves_fp8_input(recipe) ? kTransposed : kNeither);
    job.hidden = hidden.columns(0, width);
    down.dgrad.out = upstream ? hidden.values : Matrix{};
    const OwnedOperand grad_output_t = run_dgrad(context, recipe, down);
    if (job.gate && (upstream || job.recompute)) context.run(job);
    if (job.recompute) {
      const OwnedOperand hidden_t = wgrad_input(context, {recipe, down.state, down.index}, hidden);
      down.wgrad.operand = hidden_t;
      run_wgrad(context, down, grad_output_t);
    }
  }
  if (upstream) projections_backward(context, recipe, projections, saved);
}

}  // namespace ottava::fused
