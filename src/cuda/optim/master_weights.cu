// The update of 16-bit parameters that have master weights. They are small, so the kernel that
// takes any size and alignment serves them all.
#include "cuda/optim/update.h"
#include "kernels/optim/master_store.h"

namespace ottava::cuda {
namespace {

void update(const Context& context, const optim::UpdateJob<optim::WithMaster>& job) {
  UpdateBatch<optim::MasterStore, false> batch;
  for (const auto& [parameter, state] : job.updates) batch.add({parameter}, state);
  batch.run(context, job.settings, job.measure_pass);
}

const bool registered = register_kernel(DeviceType::kCuda, &update);

}  // namespace
}  // namespace ottava::cuda
