// Packed weights on the CPU: packing, unpacking, and AdamW's update.
#include "kernels/weights/packing.h"

#include "cpu/optim/update.h"

namespace ottava::cpu {
namespace {

constexpr int kRunLength = 512;

template <class Worker>
void for_each_run(const Context& context, const typename Worker::Job& job) {
  const Worker worker(job);
  const auto count = [&](size_t) { return worker.count(); };
  for_each_share<kRunLength>(context, 1, count, [&](size_t, int64_t begin, int64_t end) {
    vectorised([&] {
      const Worker own = worker;  // a copy, which byte stores cannot alias
      for (int64_t first = begin; first < end; first += kRunLength) {
        own.template run<Lanes<kRunLength>>(first);
      }
    });
  });
}

const bool registered =
    register_kernel(DeviceType::kCpu, &for_each_run<Packer>) &&
    register_kernel(DeviceType::kCpu, &for_each_run<Unpacker>) &&
    register_kernel(DeviceType::kCpu, &update<PackedStore, PackedParameter, kRunLength>);

}  // namespace
}  // namespace ottava::cpu
