// Whether a cached operand is current.
#include "kernels/weights/cache.h"

namespace ottava::cpu {
namespace {

void look_up(const Context& /*context*/, const CacheLookupJob& job) { look_up_cache(job); }

const bool registered = register_kernel(DeviceType::kCpu, &look_up);

}  // namespace
}  // namespace ottava::cpu
