// The job behind routing.h, under the rules of jobs.h.
#pragma once

#include "ottava/routing.h"

namespace ottava {

/// See `route`.
struct RouteJob {
  static constexpr const char* kName = "route";
  ExpertRuns runs;
  const int64_t* choices;
  int64_t count;
  int64_t rows;          ///< runs.rows_for(count)
  int64_t* places;       ///< receives the row of each choice
  int32_t* ends;         ///< receives the end of each run
  int64_t* row_experts;  ///< receives the expert of each row; the last has those left over

  /// The first row of an expert's run. Call it only after `ends` is filled.
  [[nodiscard]] OTTAVA_INLINE int64_t start_of(int64_t expert) const {
    return expert == 0 ? 0 : ends[expert - 1];
  }

  /// The single launch leaves rows outside every run unwritten, so there the last run takes them.
  [[nodiscard]] OTTAVA_INLINE int32_t stretched(int64_t expert, int32_t end) const {
    return runs.single_launch && expert + 1 == runs.experts ? static_cast<int32_t>(rows) : end;
  }
};

}  // namespace ottava
