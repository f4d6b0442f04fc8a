// The state of delayed scaling for one operand: a row of floats on the device, zero at first.
#pragma once

#include "ottava/bits.h"

namespace ottava {

enum class Reducer : uint8_t { kMax, kMostRecent };

struct HistoryRule {
  int32_t length = 16;
  int32_t margin = 0;
  Reducer reducer = Reducer::kMax;

  bool operator==(const HistoryRule&) const = default;
};

struct History {
  static constexpr int kObserved = 0;  ///< the amax of this step's training passes so far
  static constexpr int kBasis = 1;     ///< what scales come from; zero while there is no history
  static constexpr int kEntries = 2;   ///< from here on, earlier steps' amaxes, newest first

  float* state = nullptr;
  HistoryRule rule;

  /// Ends a step. One that saw nothing, only zeros or a non-finite value leaves no entry.
  OTTAVA_INLINE void advance() const {
    const float observed = state[kObserved];
    state[kObserved] = 0.0F;
    if (!is_finite(observed) || observed <= 0.0F) return;

    float* entries = state + kEntries;
    float largest = observed;
    for (int age = rule.length - 1; age > 0; --age) {
      entries[age] = entries[age - 1];
      largest = larger(largest, entries[age]);
    }
    entries[0] = observed;
    const float reduced = rule.reducer == Reducer::kMax ? largest : observed;
    const float basis = reduced * float_of(power_of_two_bits(rule.margin));
    state[kBasis] = float_of(smaller(bits_of(basis), kInfinityBits - 1));
  }
};

}  // namespace ottava
