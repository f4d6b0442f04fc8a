// Checks and plans RMSNorm.
#include "ottava/backend/error.h"
#include "ottava/backend/fused.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"

namespace ottava::fused {
namespace {

void require_fit(const Norm& norm, const Matrix& input) {
  require(!norm.weight || (norm.weight.rows == 1 && norm.weight.cols == input.cols),
          "the input has ", input.cols, " features, but the norm takes ",
          norm.weight.rows * norm.weight.cols);
}

bool is_shaped_like(const Matrix& matrix, const Matrix& input) {
  return matrix.rows == input.rows && matrix.cols == input.cols;
}

}  // namespace

void rms_norm(const Context& context, const Norm& norm, const Matrix& input, const Matrix& output,
              const Matrix& amax) {
  require_fit(norm, input);
  require(is_shaped_like(output, input) && output.has_contiguous_rows(),
          "a norm's output must be row-major, in its input's shape");
  require(!amax || (amax.dtype == DType::kF32 && amax.cols == 1 &&
                    (amax.rows == 1 || amax.rows == input.rows)),
          "a norm's amax is one float32, or one for each row");
  if (amax) context.run(CopyJob{.to = amax});
  if (!input) return;
  const ScratchMatrix weight = with_contiguous_rows(context, norm.weight);
  const ScratchMatrix source = with_contiguous_rows(context, input);
  context.run(NormJob{{weight, norm.epsilon, norm.offset}, source, {output, amax}});
}

void rms_norm_backward(const Context& context, const Norm& norm, const Matrix& input,
                       const Matrix& grad_output, const Matrix& grad_input,
                       const Matrix& grad_weight) {
  require_fit(norm, input);
  require(is_shaped_like(grad_output, input), "the output gradient does not fit the norm's input");
  require(!grad_input || (is_shaped_like(grad_input, input) && grad_input.has_contiguous_rows() &&
                          grad_input.dtype == input.dtype),
          "a norm's input gradient must be row-major, in its input's shape and dtype");
  require(!grad_weight || (grad_weight.rows == 1 && grad_weight.cols == input.cols),
          "a norm's weight gradient must be one row of ", input.cols);

  ScratchMatrix bands;
  if (grad_weight) {
    bands = {context, DType::kF32, ceil_div(input.rows, NormBackwardJob::kBandRows), input.cols};
  }
  if (input) {
    const ScratchMatrix weight = with_contiguous_rows(context, norm.weight);
    const ScratchMatrix source = with_contiguous_rows(context, input);
    const ScratchMatrix gradient = with_contiguous_rows(context, grad_output);
    context.run(
        NormBackwardJob{{weight, norm.epsilon, norm.offset}, source, gradient, grad_input, bands});
  }
  if (grad_weight) cast(context, bands, CastSpec{}, {}, {}, {.column_sums = grad_weight});
}

}  // namespace ottava::fused
