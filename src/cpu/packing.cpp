// Packed weights on the CPU: packing, unpacking, and AdamW's update.
#include "ottava/packing.h"

#include "cpu/update.h"

namespace ottava::cpu {
namespace {

constexpr int kRunLength = 128;

template <class Job>
void for_each_run(const Context& context, const Job& job) {
  for_each_share(context, job.count(), [&](int64_t begin, int64_t end) {
    vectorised([&] {
      const Job own = job;  // a copy, which byte stores cannot alias
      for (int64_t first = begin; first < end; first += kRunLength) {
        own.template run<Lanes<kRunLength>>(first);
      }
    });
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &for_each_run<PackJob>) &&
                        register_kernel(DeviceType::kCpu, &for_each_run<UnpackJob>) &&
                        register_kernel(DeviceType::kCpu, &update<optim::PackedParameter>);

}  // namespace
}  // namespace ottava::cpu
