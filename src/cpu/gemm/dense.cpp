// Dense GEMMs: ours where it is faster, else the caller's host library.
#include "cpu/gemm/bf16.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"

namespace ottava::cpu {
namespace {

double factor(const float* scale) { return scale == nullptr ? 1.0 : mantissa_part(*scale); }

ScratchMatrix as_dtype(const Context& context, const Matrix& matrix, DType dtype) {
  if (!matrix || matrix.dtype == dtype) return with_contiguous_rows(context, matrix);
  ScratchMatrix converted(context, dtype, matrix.rows, matrix.cols);
  context.run(CopyJob{.from = matrix, .to = converted});
  return converted;
}

void dense_gemm(const Context& context, const DenseGemmJob& job) {
  const ScratchMatrix bias = as_dtype(context, job.epilogue.bias, job.out.dtype);
  const auto of = [&](const Matrix& a, const Matrix& b) {
    return HostGemm{
        a, b, job.out, bias, factor(job.scale_a) * factor(job.scale_b), job.epilogue.accumulate};
  };
  DecodeJob decode{.input = job.b_codes, .exponent_only = job.scale_b != nullptr};
  if (job.a.dtype == DType::kBF16 && try_bf16_gemm(context, of(job.a, job.b), decode)) return;
  if (job.b_codes) {
    const ScratchMatrix b(context, job.b.dtype, job.b.rows, job.b.cols);
    DenseGemmJob decoded = job;
    decoded.b = decode.out = b;
    decoded.b_codes = {};
    context.run(decode);
    return dense_gemm(context, decoded);
  }
  if (job.a.dtype == job.out.dtype) return context.host_gemm(of(job.a, job.b));
  context.host_gemm(
      of(as_dtype(context, job.a, DType::kF32), as_dtype(context, job.b, DType::kF32)));
}

const bool registered = register_kernel(DeviceType::kCpu, &dense_gemm);

}  // namespace
}  // namespace ottava::cpu
