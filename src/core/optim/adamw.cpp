// Checks the optimizer's arguments, and hands its jobs to the device.
#include "ottava/optim/adamw.h"

#include "kernels/optim/states.h"
#include "ottava/backend/error.h"
#include "ottava/backend/optim.h"

namespace ottava::optim {
namespace {

void require_aligned(const void* moments) {
  require(reinterpret_cast<uintptr_t>(moments) % kStatePadding == 0,
          "the moments must be 16-byte aligned");
}

void recode(const Context& context, const RecodeJob& job) {
  require_aligned(job.moments.buffer);
  if (job.moments.count > 0) context.run(job);
}

}  // namespace

States parse_states(std::string_view name) {
  for (const States states : kAllStates) {
    if (name == with_states(states, []<class S>(S) { return S::kName; })) return states;
  }
  refuse("states must be fp8, hif8, mxfp8 or fp32, not '", name, "'");
}

int64_t state_bytes(States states, int64_t count, bool amsgrad) {
  require(count >= 0 && count < int64_t{1} << 56, "a parameter cannot have ", count, " elements");
  return with_states(states, [&]<class S>(S) { return MomentOffsets<S>{count, amsgrad}.bytes(); });
}

void add_squared_norm(const Context& context, std::span<const Gradient> gradients, double weight,
                      double* total) {
  require(weight >= 0.0, "a gradient's weight in the norm cannot be ", weight);
  if (!gradients.empty()) context.run(SquaredNormJob{gradients, weight, total});
}

void compute_step_status(const Context& context, const StepCheck& step_check) {
  require(step_check.max_norm > 0.0, "max_grad_norm must be above zero, not ", step_check.max_norm);
  context.run(StepStatusJob{step_check});
}

void check_state(const ParameterState& state) { require_aligned(state.moments); }

template <class Parameter>
void update(const Context& context, std::span<const Update<Parameter>> updates,
            const Settings& settings) {
  for (const Update<Parameter>& each : updates) check_state(each.state);
  if (!updates.empty()) context.run(UpdateJob<Parameter>{updates, settings});
}

template void update(const Context&, std::span<const Update<Dense>>, const Settings&);
template void update(const Context&, std::span<const Update<WithMaster>>, const Settings&);

void encode_moments(const Context& context, States states, const MomentValues& moments) {
  recode(context, {moments, states, true});
}

void decode_moments(const Context& context, States states, const MomentValues& moments) {
  recode(context, {moments, states, false});
}

void accumulate(const Context& context, const Accumulation& accumulation) {
  context.run(AccumulateJob{accumulation});
}

}  // namespace ottava::optim
