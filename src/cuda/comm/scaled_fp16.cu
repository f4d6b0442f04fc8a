// Values to scaled fp16 and back: one block of threads for each exponent.
#include "cuda/common/vec.h"
#include "kernels/comm/scaled_fp16.h"

namespace ottava::cuda {
namespace {

constexpr int kPerThread = 8;  // one 16-byte access of fp16
constexpr int kThreads = kScaledFp16Block / kPerThread;

__global__ void __launch_bounds__(kThreads)
    scale_kernel(const __grid_constant__ ScaledFp16Job job) {
  const auto across = static_cast<unsigned>(job.exponents.cols);
  const int64_t row = blockIdx.x / across;
  const int64_t block = blockIdx.x % across;
  const int64_t col = block * kScaledFp16Block + int64_t{threadIdx.x} * kPerThread;
  const int64_t count = job.from.cols - col;
  if (count <= 0) return;

  const E8M0 exponent = *job.exponents.at<E8M0>(row, block);
  float values[kPerThread];
  load_floats(job.from.data, job.from.dtype, row * job.from.row_stride + col, count, values);
  const float multiplier = block_multiplier(job, exponent);
#pragma unroll
  for (float& value : values) value *= multiplier;
  store_floats(job.to.data, job.to.dtype, row * job.to.row_stride + col, count, values);
}

void scale(const Context& context, const ScaledFp16Job& job) {
  launch(context, scale_kernel, job.exponents.rows * job.exponents.cols, kThreads, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &scale);

}  // namespace
}  // namespace ottava::cuda
