// Dense products, on the caller's host library.
#include "ottava/context.h"
#include "ottava/jobs.h"

namespace ottava::cpu {
namespace {

double factor(const float* scale) { return scale == nullptr ? 1.0 : mantissa_part(*scale); }

void product(const Context& context, const DenseProductJob& job) {
  Matrix bias = job.bias;
  ScratchMatrix converted;
  if (bias && bias.dtype != job.out.dtype) {
    converted = {context, job.out.dtype, 1, bias.cols};
    context.run(CopyJob{.from = bias, .to = converted});
    bias = converted;
  }
  context.host_product({.a = job.a,
                        .b = job.b,
                        .out = job.out,
                        .bias = bias,
                        .alpha = factor(job.scale_a) * factor(job.scale_b),
                        .accumulate = job.accumulate});
}

const bool registered = register_kernel(DeviceType::kCpu, &product);

}  // namespace
}  // namespace ottava::cpu
