// Whether a cached form is current: one thread, whose answer the cast's kernels test.
#include "cuda/runtime.h"
#include "ottava/cache.h"

namespace ottava::cuda {
namespace {

__global__ void visit_kernel(const VisitJob job) {
  *job.current = job.ledger->visit(*job.clock) ? 1 : 0;
}

void visit(const Context& context, const VisitJob& job) {
  launch(context, visit_kernel, 1, 1, job);
}

const bool registered = register_kernel(DeviceType::kCuda, &visit);

}  // namespace
}  // namespace ottava::cuda
