// Whether a cached operand is current: one thread, whose answer the cast's kernels test.
#include "cuda/common/runtime.h"
#include "kernels/weights/cache.h"

namespace ottava::cuda {
namespace {

__global__ void look_up_kernel(const CacheLookupJob job) { look_up_cache(job); }

void look_up(const Context& context, const CacheLookupJob& job) {
  launch(context, look_up_kernel, 1, 1, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &look_up);

}  // namespace
}  // namespace ottava::cuda
