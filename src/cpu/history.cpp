// Delayed scaling: whether a history fitted its tensor, and the end of a step.
#include "ottava/context.h"
#include "ottava/jobs.h"

namespace ottava::cpu {
namespace {

void advance(const Context& /*context*/, const AdvanceJob& job) {
  for (const History& history : job.histories) history.advance();
}

void verify(const Context& /*context*/, const VerifyScalesJob& job) { job.verify(); }

const bool registered =
    register_kernel(DeviceType::kCpu, &advance) && register_kernel(DeviceType::kCpu, &verify);

}  // namespace
}  // namespace ottava::cpu
