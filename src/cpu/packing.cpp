// Packed weights on the CPU: packing, unpacking, and AdamW's update.
#include "ottava/packing.h"

#include "cpu/update.h"

namespace ottava::cpu {
namespace {

constexpr int kRunLength = 512;

template <class Job>
void for_each_run(const Context& context, const Job& job) {
  const auto count = [&](size_t) { return job.count(); };
  for_each_share<kRunLength>(context, 1, count, [&](size_t, int64_t begin, int64_t end) {
    vectorised([&] {
      const Job own = job;  // a copy, which byte stores cannot alias
      for (int64_t first = begin; first < end; first += kRunLength) {
        own.template run<Lanes<kRunLength>>(first);
      }
    });
  });
}

const bool registered =
    register_kernel(DeviceType::kCpu, &for_each_run<PackJob>) &&
    register_kernel(DeviceType::kCpu, &for_each_run<UnpackJob>) &&
    register_kernel(DeviceType::kCpu, &update<optim::PackedParameter, kRunLength>);

}  // namespace
}  // namespace ottava::cpu
