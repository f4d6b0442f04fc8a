// Sorting a router's choices into runs of rows, one run for each expert; see grouped.h.
//
// No size depends on what was chosen, so the host never waits for the device.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// How the experts' runs of rows are padded.
struct ExpertRuns {
  int64_t experts = 1;
  int64_t alignment = 1;       ///< each run is padded to a multiple of this
  bool single_launch = false;  ///< whether the runs are for prepare_single_launch's kernel

  /// How many rows hold any `count` choices. Refuses more rows than int32 can count.
  [[nodiscard]] int64_t rows_for(int64_t count) const;

  [[nodiscard]] OTTAVA_INLINE bool has(int64_t expert) const {
    return expert >= 0 && expert < experts;
  }

  /// The single launch takes no empty sum, so there an idle expert is padded too.
  [[nodiscard]] OTTAVA_INLINE int32_t padded(int32_t size) const {
    const bool at_least_one = single_launch && alignment > 1;
    return static_cast<int32_t>(round_up(larger(size, at_least_one ? 1 : 0), alignment));
  }
};

/// Where `route` writes, in the device's memory.
struct Routes {
  int64_t* places;  ///< the row of each choice
  int32_t* ends;    ///< the end of each expert's run
  int64_t*
      row_experts;  ///< the expert of each of rows_for(count) rows; the last has those left over
};

/// Sorts `count` choices, each the index of an expert. A run keeps its choices in their order. The
/// CPU throws std::out_of_range for a choice that names no expert. CUDA cannot, and gives it the
/// place rows_for(count), which is no row.
void route(const Context& context, const ExpertRuns& runs, const int64_t* choices, int64_t count,
           const Routes& routes);

}  // namespace ottava
