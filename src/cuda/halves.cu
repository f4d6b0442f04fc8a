// Values to scaled fp16 and back: one block of threads for each exponent.
#include "cuda/pack.h"
#include "ottava/halves.h"

namespace ottava::cuda {
namespace {

constexpr int kPerThread = 8;  // one 16-byte access of halves
constexpr int kThreads = kHalvesBlock / kPerThread;

__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ HalvesJob job) {
  const auto across = static_cast<unsigned>(job.exponents.cols);
  const int64_t row = blockIdx.x / across;
  const int64_t block = blockIdx.x % across;
  const int64_t col = block * kHalvesBlock + int64_t{threadIdx.x} * kPerThread;
  const int64_t count = job.from.cols - col;
  if (count <= 0) return;

  const E8M0 exponent = *job.exponents.at<E8M0>(row, block);
  float values[kPerThread];
  load_floats(job.from.data, job.from.dtype, row * job.from.row_stride + col, count, values);
  const float multiplier = job.multiplier(exponent);
#pragma unroll
  for (float& value : values) value *= multiplier;
  store_floats(job.to.data, job.to.dtype, row * job.to.row_stride + col, count, values);
}

void scale(const Context& context, const HalvesJob& job) {
  launch(context, scale_kernel, job.exponents.rows * job.exponents.cols, kThreads, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &scale);

}  // namespace
}  // namespace ottava::cuda
