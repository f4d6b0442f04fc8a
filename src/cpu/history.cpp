// The end of a step of delayed scaling.
#include "ottava/context.h"
#include "ottava/jobs.h"

namespace ottava::cpu {
namespace {

void advance(const Context& /*context*/, const AdvanceJob& job) {
  for (const History& history : job.histories) history.advance();
}

const bool registered = register_kernel(DeviceType::kCpu, &advance);

}  // namespace
}  // namespace ottava::cpu
