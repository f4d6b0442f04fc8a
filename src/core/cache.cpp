#include "ottava/cache.h"

#include <array>
#include <mutex>

#include "ottava/jobs.h"

namespace ottava {
namespace {

// A form is stamped before it is cast, and another thread must not take it in between.
std::mutex& mutex_of(const Ledger* ledger) {
  static std::array<std::mutex, 61> mutexes;  // a prime, so that aligned addresses spread
  return mutexes[reinterpret_cast<uintptr_t>(ledger) % mutexes.size()];
}

}  // namespace

void refresh(const Context& context, const Matrix& input, const CastSpec& spec,
             const Quantized& form, const VisitJob& visit) {
  const std::scoped_lock lock(mutex_of(visit.ledger));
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
