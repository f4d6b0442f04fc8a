// The update of 16-bit parameters that have master weights. They are small, so the kernel that
// takes any size and alignment serves them all.
#include "cuda/update.h"
#include "ottava/optim/mastered.h"

namespace ottava::cuda {
namespace {

void update(const Context& context, const optim::UpdateJob<optim::Mastered>& job) {
  UpdateBatch<optim::Mastered, false> batch;
  for (const auto& [parameter, slot] : job.updates) batch.add(parameter, slot);
  batch.run(context, job.settings);
}

const bool registered = register_kernel(DeviceType::kCuda, &update);

}  // namespace
}  // namespace ottava::cuda
