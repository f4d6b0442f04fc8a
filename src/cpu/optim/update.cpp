// The update of ordinary parameters, and moments to and from fp32.
#include "cpu/optim/update.h"

namespace ottava::cpu {
namespace {

void recode(const Context& context, const optim::RecodeJob& job) {
  optim::with_states(job.states, [&]<class S>(S) {
    for_each_share(context, job.moments.count, [&](int64_t begin, int64_t end) {
      vectorised([&] {
        for (int64_t first = begin; first < end; first += kShareUnit) {
          if (job.encode) {
            optim::encode_run<S, Lanes<kShareUnit>>(job.moments, first);
          } else {
            optim::decode_run<S, Lanes<kShareUnit>>(job.moments, first);
          }
        }
      });
    });
  });
}

const bool registered =
    register_kernel(DeviceType::kCpu, &update<optim::DenseStore, optim::Dense, 256>) &&
    register_kernel(DeviceType::kCpu, &recode);

}  // namespace
}  // namespace ottava::cpu
