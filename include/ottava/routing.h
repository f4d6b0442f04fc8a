// Sorting a router's choices into runs of rows, one run for each expert; see grouped.h.
//
// No size depends on what was chosen, so the host never waits for the device.
#pragma once

#include "ottava/context.h"

namespace ottava {

struct RunLayout {
  int64_t experts = 1;
  int64_t alignment = 1;       ///< each run is padded to a multiple of this
  bool single_launch = false;  ///< whether the runs are for prepare_single_launch's kernel

  /// How many rows hold any `count` choices. Refuses a layout whose rows int32 cannot count.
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

/// A run keeps its choices in their order. The CPU throws std::out_of_range for a choice that names
/// no expert. CUDA cannot, and gives it the place `rows`, which is no row.
struct RouteJob {
  static constexpr const char* kName = "route";
  RunLayout layout;
  const int64_t* choices;
  int64_t count;
  int64_t rows;          ///< layout.rows_for(count)
  int64_t* places;       ///< receives the row of each choice
  int32_t* ends;         ///< receives the end of each run
  int64_t* row_experts;  ///< receives the expert of each row; the last has those left over

  /// Once `ends` is filled.
  [[nodiscard]] OTTAVA_INLINE int64_t start_of(int64_t expert) const {
    return expert == 0 ? 0 : ends[expert - 1];
  }

  /// The single launch leaves rows outside every run unwritten, so there the last run takes them.
  [[nodiscard]] OTTAVA_INLINE int32_t stretched(int64_t expert, int32_t end) const {
    return layout.single_launch && expert + 1 == layout.experts ? static_cast<int32_t>(rows) : end;
  }
};

}  // namespace ottava
