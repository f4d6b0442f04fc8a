// The update of ordinary parameters, and moments to and from fp32.
#include "cuda/optim/update.h"

namespace ottava::cuda {
namespace {

void update(const Context& context, const optim::UpdateJob<optim::Dense>& job) {
  UpdateBatch<optim::DenseStore, true> regular;
  UpdateBatch<optim::DenseStore, false> others;
  for (const auto& [parameter, state] : job.updates) {
    if (is_regular(state, job.settings) && !job.measure_pass && is_aligned(parameter.data, 16)) {
      regular.add({parameter}, state);
    } else {
      others.add({parameter}, state);
    }
  }
  regular.run(context, job.settings, job.measure_pass);
  others.run(context, job.settings, job.measure_pass);
}

template <class S>
__global__ void __launch_bounds__(kUpdateThreads)
    recode_kernel(const optim::MomentValues moments, bool encode) {
  if (encode) {
    optim::encode_run<S, Lanes<S::kBlock>>(moments, grid_thread() * kRunLength);
  } else {
    optim::decode_run<S, Lanes<S::kBlock>>(moments, grid_thread() * kRunLength);
  }
}

void recode(const Context& context, const optim::RecodeJob& job) {
  optim::with_states(job.states, [&]<class S>(S) {
    launch(context, recode_kernel<S>, ceil_div(job.moments.count, kUpdateTile), kUpdateThreads,
           job.moments, job.encode);
  });
}

const bool registered =
    register_kernel(DeviceType::kCuda, &update) && register_kernel(DeviceType::kCuda, &recode);

}  // namespace
}  // namespace ottava::cuda
