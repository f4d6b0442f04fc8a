// Memory and threads.
#include <exception>
#include <new>

#include "ottava/backend/error.h"
#include "ottava/host.h"

namespace ottava {

Buffer HostContext::allocate(int64_t bytes) const {
  static constexpr std::align_val_t kAlignment{64};
  require(bytes >= 0, "cannot allocate ", bytes, " bytes");
  return {::operator new(bytes, kAlignment),
          [](void* data) { ::operator delete(data, kAlignment); }};
}

void HostContext::parallel_for(int64_t count, int64_t grain, const Range& body) const {
  if (count <= grain) return body(0, count);
  constexpr int64_t kMostRanges = 1024;
  const int64_t step = larger(grain, ceil_div(count, kMostRanges));
  std::exception_ptr failure;  // an exception must not leave a parallel region
#pragma omp parallel for schedule(static)
  for (int64_t begin = 0; begin < count; begin += step) {
    try {
      body(begin, smaller(begin + step, count));
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ottava
