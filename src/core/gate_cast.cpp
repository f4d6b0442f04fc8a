#include "gate_cast.h"

#include <array>

#include "ottava/matmul.h"
#include "ottava/observer.h"

namespace ottava::fused {
namespace {

// Columns of a result, from a multiple of kPadding. The scale is written with the first column.
GateCastTarget target_of(const GateResult& result, int64_t first, int64_t width, float* measured) {
  const auto columns = [&](const Quantized& codes) {
    Matrix part = codes.codes;
    if (!part) return part;
    part.data = part.at<uint8_t>(0, first);
    part.rows = codes.stored_rows();
    part.cols = width;
    return part;
  };
  const auto scale = [&](const Quantized& codes) {
    return codes && first == 0 ? codes.scales.at<float>(0, 0) : nullptr;
  };
  const float* history = result.options.history;
  const bool delayed = result.spec.scaling.rule == ScaleRule::kDelayed && history != nullptr;
  return {.codes = columns(result.out),
          .codes_t = columns(result.out_t.t()).t(),
          .scales = {scale(result.out), scale(result.out_t)},
          .format = result.spec.format,
          .scaling = result.spec.scaling,
          .known = delayed ? history + History::kBasis : nullptr,
          .measured = measured,
          .amax = result.options.amax};
}

bool is_wanted(const GateResult& result) { return result.out || result.out_t; }

void run(const Context& context, const GateJob& job, const GateResult& hidden,
         std::span<const GateResult> gradients) {
  const int64_t width = job.gate.cols;
  const ScratchMatrix measured(context, DType::kF32, 1, 3);
  context.run(CopyJob{.to = measured});
  const auto target = [&](const GateResult& result, int64_t first, size_t slot) {
    if (!is_wanted(result)) return GateCastTarget{};
    if (result.options.amax != nullptr && !result.options.accumulate_amax) {
      context.run(CopyJob{.to = Matrix::dense(result.options.amax, DType::kF32, 1, 1)});
    }
    return target_of(result, first, width, measured.at<float>(0, 0) + slot);
  };
  GateCastJob fused{job.activation, job.gate, job.up, {}, {target(hidden, 0, 0)}};
  if (!gradients.empty()) {
    fused.grad_hidden = job.hidden.values;
    fused.targets[1] = target(gradients.front(), 0, 1);
    fused.targets[2] =
        target(gradients.back(), gradients.size() == 1 ? width : 0, gradients.size());
  }
  context.run(fused);
}

// An observer compares a cast with its input, which the plain gate makes for it.
void run_observed(const Context& context, const GateJob& job, const GateResult& hidden,
                  std::span<const GateResult> gradients) {
  const int64_t width = job.gate.cols;
  const bool merged = gradients.size() == 1;
  const ScratchMatrix values(context, job.gate.dtype, job.gate.rows, width);
  const ScratchMatrix both(context, values.dtype, values.rows, gradients.empty() ? 0 : 2 * width);
  GateJob plain{job.activation, job.gate, job.up, {values}};
  if (!gradients.empty()) {
    context.run(CopyJob{job.hidden.values, values});
    plain.grad_gate.values = both.t().slice_rows(0, width).t();
    plain.grad_up.values = both.t().slice_rows(width, width).t();
  }
  context.run(plain);

  const auto observe = [&](const Matrix& input, const GateResult& result, const auto& work) {
    if (!is_wanted(result)) return;
    context.observer->cast(context, {input, result.spec, result.out, result.out_t, result.options},
                           work);
  };
  for (size_t i = 0; i < gradients.size(); ++i) {
    std::array<GateResult, 2> alone{};
    alone.at(i) = gradients[i];
    const Matrix& half = i == 0 ? plain.grad_gate.values : plain.grad_up.values;
    observe(merged ? both : half, gradients[i],
            [&] { run(context, job, {}, std::span(alone).first(gradients.size())); });
  }
  observe(values, hidden, [&] { run(context, job, hidden, {}); });
}

}  // namespace

bool casts_in_gate(const Context& context, const std::optional<CastSpec>& spec,
                   const GateJob& job) {
  const auto is_aligned = [](const Matrix& matrix) {
    return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride | matrix.cols) %
               kPadding ==
           0;
  };
  return spec && spec->block.is_whole() && spec->scaling.needs_amax() &&
         spec->format != Format::kHiF8 && job.gate && is_aligned(job.gate) && is_aligned(job.up) &&
         capabilities(context).casts_in_gate;
}

void gate_and_cast(const Context& context, const GateJob& job, const GateResult& hidden,
                   std::span<const GateResult> gradients) {
  (context.observer == nullptr ? run : run_observed)(context, job, hidden, gradients);
}

}  // namespace ottava::fused
