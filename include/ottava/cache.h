// An FP8 form of a weight that is cast again only after the weight has changed.
//
// The device decides, so the answer is also right in compiled code and in CUDA graphs.
#pragma once

#include "ottava/cast.h"

namespace ottava {

/// What is known of one cached form. All zero at first; in the device's memory.
struct Ledger {
  int64_t stamp;  ///< the clock's value at the last cast
  int64_t hits;
  int64_t misses;

  /// Counts a use, and says whether the form is current. Writes to the weight advance its clock,
  /// which is not positive while the weight can be written unseen.
  OTTAVA_INLINE bool visit(int64_t clock) {
    const bool current = clock > 0 && stamp == clock;
    stamp = clock;
    hits += current ? 1 : 0;
    misses += current ? 0 : 1;
    return current;
  }
};

/// *current = ledger->visit(*clock)
struct VisitJob {
  static constexpr const char* kName = "visit cache";
  const int64_t* clock;
  Ledger* ledger;
  int32_t* current;
};

/// Casts `input` into `form`, unless that is current.
void refresh(const Context& context, const Matrix& input, const CastSpec& spec,
             const Quantized& form, const VisitJob& visit);

}  // namespace ottava
