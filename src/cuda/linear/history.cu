// Delayed scaling: whether a history fitted its tensor, and the end of a step, a thread for each.
#include <algorithm>

#include "cuda/common/warp.h"
#include "kernels/linear/history.h"

namespace ottava::cuda {
namespace {

// The list travels as the kernel's argument, which may take 32,764 bytes. A CUDA graph keeps a copy
// of that, whereas it would replay an upload from host memory that is long gone.
constexpr int kBatchSize = 1360;
constexpr int kThreads = 64;

struct Batch {
  History histories[kBatchSize];
};

__global__ void __launch_bounds__(kThreads)
    advance_kernel(const __grid_constant__ Batch batch, int count) {
  if (grid_thread() >= count) return;
  const History history = batch.histories[grid_thread()];
  advance_history(history);
}

void advance(const Context& context, const AdvanceJob& job) {
  for (size_t first = 0; first < job.histories.size(); first += kBatchSize) {
    const int count = static_cast<int>(smaller<size_t>(job.histories.size() - first, kBatchSize));
    Batch batch;
    std::copy_n(&job.histories[first], count, batch.histories);
    launch(context, advance_kernel, ceil_div(count, kThreads), kThreads, batch, count);
  }
}

__global__ void verify_kernel(const __grid_constant__ VerifyScalesJob job) { verify_scales(job); }

void verify(const Context& context, const VerifyScalesJob& job) {
  launch(context, verify_kernel, 1, 1, job);
}

const bool registered =
    register_kernel(DeviceType::kCuda, &advance) && register_kernel(DeviceType::kCuda, &verify);

}  // namespace
}  // namespace ottava::cuda
