// Packed weights on CUDA: packing, unpacking, and AdamW's update.
#include "cuda/optim/update.h"
#include "cuda/weights/regular_store.h"
#include "kernels/weights/packing.h"

namespace ottava::cuda {

template <>
inline constexpr bool kNeedsMoreRegisters<PackedStore> = true;

namespace {

constexpr int kThreads = 256;

template <class Worker>
__global__ void __launch_bounds__(kThreads, 2) run_kernel(const __grid_constant__ Worker worker) {
  if (grid_thread() * kRunLength >= worker.count()) return;
  worker.template run<Lanes<kRunLength>>(grid_thread() * kRunLength);
}

template <class Worker>
void for_each_run(const Context& context, const typename Worker::Job& job) {
  const Worker worker(job);
  launch(context, run_kernel<Worker>, ceil_div(worker.count(), int64_t{kThreads} * kRunLength),
         kThreads, worker);
}

template <PackedPass kPass>
void update_pass(const Context& context, const optim::UpdateJob<PackedParameter>& job) {
  UpdateBatch<RegularPackedStore<kPass>, true> regular;
  UpdateBatch<PackedStore, false> others;
  for (const auto& [parameter, state] : job.updates) {
    const auto simple = RegularPackedStore<kPass>::of(parameter);
    if (simple && is_regular(state, job.settings)) {
      regular.add(*simple, state);
    } else {
      others.add({parameter}, state);
    }
  }
  regular.run(context, job.settings, job.measure_pass);
  others.run(context, job.settings, job.measure_pass);
}

void update(const Context& context, const optim::UpdateJob<PackedParameter>& job) {
  if (job.measure_pass) return update_pass<PackedPass::kMeasure>(context, job);
  update_pass<PackedPass::kStore>(context, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &for_each_run<Packer>) &&
                        register_kernel(DeviceType::kCuda, &for_each_run<Unpacker>) &&
                        register_kernel(DeviceType::kCuda, &update);

}  // namespace
}  // namespace ottava::cuda
