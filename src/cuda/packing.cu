// Packed weights on CUDA: packing, unpacking, and AdamW's update.
#include "cuda/regular_packed.h"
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

template <optim::PackedPass kPass>
void update_pass(const Context& context, const optim::UpdateJob<optim::PackedParameter>& job) {
  UpdateBatch<RegularPacked<kPass>, true> regular;
  UpdateBatch<optim::PackedParameter, false> others;
  for (const auto& [parameter, slot] : job.updates) {
    const auto simple = RegularPacked<kPass>::of(parameter);
    if (simple && is_regular(slot, job.settings)) {
      regular.add(*simple, slot);
    } else {
      others.add(parameter, slot);
    }
  }
  regular.run(context, job.settings);
  others.run(context, job.settings);
}

void update(const Context& context, const optim::UpdateJob<optim::PackedParameter>& job) {
  if (job.settings.rehearsal) return update_pass<optim::PackedPass::kMeasure>(context, job);
  update_pass<optim::PackedPass::kStore>(context, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &for_each_run<PackJob>) &&
                        register_kernel(DeviceType::kCuda, &for_each_run<UnpackJob>) &&
                        register_kernel(DeviceType::kCuda, &update);

}  // namespace
}  // namespace ottava::cuda
