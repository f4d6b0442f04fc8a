#include "ottava/cache.h"

#include "ottava/jobs.h"

namespace ottava {

void refresh(const Context& context, const Matrix& input, const CastSpec& spec,
             const Quantized& form, const VisitJob& visit) {
  context.run(visit);
  try {
    cast(context, input, spec, form, {}, {.skip = visit.current, .role = kWeight});
  } catch (...) {
    // Callers recover from a failed allocation, and must not then find the old codes stamped.
    context.run(CopyJob{.to = Matrix::dense(&visit.ledger->stamp, DType::kByte, 1, 8)});
    throw;
  }
}

}  // namespace ottava
