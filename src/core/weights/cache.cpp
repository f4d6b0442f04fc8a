// Casting a cached operand again when its weight has changed.
#include "ottava/cache.h"

#include <array>
#include <mutex>

#include "ottava/backend/jobs.h"
#include "ottava/backend/weights.h"

namespace ottava {
namespace {

// An operand is stamped before it is cast, and another thread must not take it in between.
std::mutex& mutex_of(const CacheVersion* version) {
  static std::array<std::mutex, 61> mutexes;  // a prime, so that aligned addresses spread
  return mutexes[reinterpret_cast<uintptr_t>(version) % mutexes.size()];
}

}  // namespace

void refresh(const Context& context, const Matrix& input, const CastSpec& spec,
             const Quantized& cached, const CacheLookup& lookup) {
  const std::scoped_lock lock(mutex_of(lookup.version));
  context.run(CacheLookupJob{lookup});
  try {
    cast(context, input, spec, cached, {}, {.skip = lookup.current, .role = kWeight});
  } catch (...) {
    // Callers recover from a failed allocation, and must not then find the old codes stamped.
    context.run(CopyJob{.to = Matrix::dense(&lookup.version->stamp, DType::kByte, 1, 8)});
    throw;
  }
}

}  // namespace ottava
