#include "ottava/optim/adamw.h"

#include "ottava/error.h"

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
  return with_states(states, [&]<class S>(S) { return StateLayout<S>{count, amsgrad}.bytes(); });
}

void add_squared_norm(const Context& context, std::span<const Gradient> gradients, double weight,
                      double* total) {
  require(weight >= 0.0, "a gradient's weight in the norm cannot be ", weight);
  if (!gradients.empty()) context.run(SquaredNormJob{gradients, weight, total});
}

void judge(const Context& context, const Judgement& judgement) {
  require(judgement.max_norm > 0.0, "max_grad_norm must be above zero, not ", judgement.max_norm);
  context.run(JudgeJob{judgement});
}

void check_slot(const Slot& slot) { require_aligned(slot.moments); }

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
