// Delayed scaling: whether a history fitted its tensor, and the end of a step.
#include "kernels/linear/history.h"
#include "ottava/context.h"

namespace ottava::cpu {
namespace {

void advance(const Context& /*context*/, const AdvanceJob& job) {
  for (const History& history : job.histories) advance_history(history);
}

void verify(const Context& /*context*/, const VerifyScalesJob& job) { verify_scales(job); }

const bool registered =
    register_kernel(DeviceType::kCpu, &advance) && register_kernel(DeviceType::kCpu, &verify);

}  // namespace
}  // namespace ottava::cpu
