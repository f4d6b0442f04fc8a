// A counting sort of a router's choices.
#include "ottava/backend/moe.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace ottava::cpu {
namespace {

void route(const Context& /*context*/, const RouteJob& job) {
  const ExpertRuns& runs = job.runs;
  int32_t* sizes = job.ends;
  std::fill_n(sizes, runs.experts, 0);
  for (int64_t i = 0; i < job.count; ++i) {
    const int64_t expert = job.choices[i];
    if (!runs.has(expert)) {
      throw std::out_of_range("expert " + std::to_string(expert) + " is out of range for " +
                              std::to_string(runs.experts) + " experts");
    }
    job.places[i] = sizes[expert]++;
  }

  int32_t start = 0;
  for (int64_t expert = 0; expert < runs.experts; ++expert) {
    const int32_t end = start + runs.padded(sizes[expert]);
    std::fill(job.row_experts + start, job.row_experts + end, expert);
    job.ends[expert] = job.stretched(expert, end);
    start = end;
  }
  std::fill(job.row_experts + start, job.row_experts + job.rows, runs.experts - 1);
  for (int64_t i = 0; i < job.count; ++i) job.places[i] += job.start_of(job.choices[i]);
}

const bool registered = register_kernel(DeviceType::kCpu, &route);

}  // namespace
}  // namespace ottava::cpu
