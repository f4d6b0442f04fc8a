// Whether a cached form is current.
#include "ottava/cache.h"

namespace ottava::cpu {
namespace {

void visit(const Context& /*context*/, const VisitJob& job) {
  *job.current = job.ledger->visit(*job.clock) ? 1 : 0;
}

const bool registered = register_kernel(DeviceType::kCpu, &visit);

}  // namespace
}  // namespace ottava::cpu
