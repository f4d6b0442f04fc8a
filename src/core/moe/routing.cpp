// How many rows a router's choices can need, and the call that sorts them.
#include "ottava/routing.h"

#include <limits>

#include "ottava/backend/error.h"
#include "ottava/backend/moe.h"

namespace ottava {

int64_t ExpertRuns::rows_for(int64_t count) const {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  require(experts > 0 && experts <= kLimit, "cannot route to ", experts, " experts");
  require(alignment > 0 && alignment <= kLimit, "cannot pad runs to multiples of ", alignment);
  require(count >= 0 && count <= kLimit, "cannot route ", count, " choices");
  const int64_t rows = alignment > 1 ? (count / alignment + experts) * alignment : count;
  require(rows <= kLimit, "the experts would take ", rows, " rows, and the limit is ", kLimit);
  return rows;
}

void route(const Context& context, const ExpertRuns& runs, const int64_t* choices, int64_t count,
           const Routes& routes) {
  context.run(RouteJob{runs, choices, count, runs.rows_for(count), routes.places, routes.ends,
                       routes.row_experts});
}

}  // namespace ottava
