// Packed weights on CUDA: packing, unpacking, and AdamW's update.
#include "cuda/update.h"
#include "ottava/packing.h"

namespace ottava::cuda {
namespace {

constexpr int kThreads = 256;

template <class Job>
__global__ void __launch_bounds__(kThreads, 2) run_kernel(const __grid_constant__ Job job) {
  if (grid_thread() * kRunLength >= job.count()) return;
  job.template run<Lanes<kRunLength>>(grid_thread() * kRunLength);
}

template <class Job>
void for_each_run(const Context& context, const Job& job) {
  launch(context, run_kernel<Job>, ceil_div(job.count(), int64_t{kThreads} * kRunLength), kThreads,
         job);
}

const bool registered = register_kernel(DeviceType::kCuda, &for_each_run<PackJob>) &&
                        register_kernel(DeviceType::kCuda, &for_each_run<UnpackJob>) &&
                        register_kernel(DeviceType::kCuda, &update<optim::PackedParameter>);

}  // namespace
}  // namespace ottava::cuda
