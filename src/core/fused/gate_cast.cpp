#include "core/fused/gate_cast.h"

#include <array>

#include "ottava/backend/jobs.h"
#include "ottava/observer.h"

namespace ottava::fused {
namespace {

// Describes `width` columns of a result to the kernel. `first` is a multiple of kPadding. The scale
// is written with the first column.
GateCastTarget target_of(const GateResult& result, int64_t first, int64_t width) {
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
  return {.codes = columns(result.out),
          .codes_t = columns(result.out_t.t()).t(),
          .scales = {scale(result.out), scale(result.out_t)},
          .format = native_format(result.spec.format).value(),
          .scaling = result.spec.scaling};
}

bool is_wanted(const GateResult& result) { return result.out || result.out_t; }

bool has_history(const GateResult& result) {
  return result.spec.scaling.rule == ScaleRule::kDelayed && result.options.history != nullptr;
}

// As in `cast`, results whose histories turn out not to fit them are made a second time.
void run(const Context& context, const GateJob& job, const GateResult& hidden,
         std::span<const GateResult> gradients) {
  constexpr size_t kResults = 3;
  const int64_t width = job.gate.cols;
  const ScratchMatrix scratch(context, DType::kF32, 1, kResults + 1);  // the amaxes, and a flag
  context.run(CopyJob{.to = scratch});
  GateCastJob first{job.activation, job.gate, job.up};
  if (!gradients.empty()) first.grad_hidden = job.hidden.values;
  GateCastJob second = first;
  VerifyScalesJob verify;

  const auto add = [&](size_t index, const GateResult& result, int64_t column, size_t scale_index) {
    if (!is_wanted(result)) return;
    const CastOptions& options = result.options;
    float* measured = scratch.at<float>(0, 0) + scale_index;
    GateCastTarget& target = first.targets[index] = target_of(result, column, width);
    target.basis = measured;
    if (has_history(result)) {
      second.targets[index] = target;
      target.basis = options.history + History::kBasis;
      target.amax = measured;
      verify.casts[scale_index] = {options.history, measured, options.amax,
                                   options.accumulate_amax};
      second.skip = verify.all_fit = scratch.at<int32_t>(0, kResults);
      return;
    }
    target.measured = measured;
    target.amax = options.amax;
    if (options.amax != nullptr && !options.accumulate_amax) {
      context.run(CopyJob{.to = Matrix::dense(options.amax, DType::kF32, 1, 1)});
    }
  };
  add(0, hidden, 0, 0);
  if (!gradients.empty()) {
    add(1, gradients.front(), 0, 1);
    add(2, gradients.back(), gradients.size() == 1 ? width : 0, gradients.size());
  }
  context.run(first);
  if (second.skip == nullptr) return;
  context.run(verify);
  context.run(second);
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
         native_format(spec->format) && job.gate && is_aligned(job.gate) && is_aligned(job.up) &&
         capabilities(context).casts_in_gate;
}

void gate_and_cast(const Context& context, const GateJob& job, const GateResult& hidden,
                   std::span<const GateResult> gradients) {
  (context.observer == nullptr ? run : run_observed)(context, job, hidden, gradients);
}

}  // namespace ottava::fused
