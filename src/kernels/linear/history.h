// Delayed scaling's arithmetic: checking a history's scale against its tensor, and ending a step.
#pragma once

#include "ottava/backend/jobs.h"

namespace ottava {

/// Ends a step. One that saw nothing, only zeros or a non-finite value leaves no entry.
OTTAVA_INLINE void advance_history(History history) {
  float* state = history.state;
  const HistoryRule rule = history.rule;
  const float observed = state[History::kObserved];
  state[History::kObserved] = 0.0F;
  if (!is_finite(observed) || observed <= 0.0F) return;

  float* entries = state + History::kEntries;
  float largest = observed;
  for (int age = rule.length - 1; age > 0; --age) {
    entries[age] = entries[age - 1];
    largest = larger(largest, entries[age]);
  }
  entries[0] = observed;
  const float reduced = rule.reducer == Reducer::kMax ? largest : observed;
  const float basis = reduced * float_of(power_of_two_bits(rule.margin));
  state[History::kBasis] = float_of(smaller(bits_of(basis), kInfinityBits - 1));
}

/// Passes the measured amax on, and leaves in `basis` what the scale must come from. Returns false
/// if that is not the history, so that the tensor must be cast again.
[[nodiscard]] OTTAVA_INLINE bool verify_scale(const DelayedCast& cast) {
  if (cast.history == nullptr) return true;
  const float measured = *cast.basis;
  if (cast.amax != nullptr) {
    *cast.amax =
        float_of(larger(bits_of(measured), cast.accumulate_amax ? bits_of(*cast.amax) : 0));
  }
  const bool fits = History::fits(cast.history[History::kBasis], measured);
  if (fits) *cast.basis = cast.history[History::kBasis];
  return fits;
}

OTTAVA_INLINE void verify_scales(const VerifyScalesJob& job) {
  bool fit = true;
  for (const DelayedCast& cast : job.casts) fit = verify_scale(cast) && fit;
  if (job.all_fit == nullptr) return;
  *job.all_fit = fit || (job.skip != nullptr && *job.skip != 0) ? 1 : 0;
}

}  // namespace ottava
