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

  /// A basis this many times too large still leaves E4M3 ten powers of two of normal range.
  static constexpr float kMostHeadroom = 32.0F;

  float* state = nullptr;
  HistoryRule rule;

  /// Whether the scale of `basis` neither clips a tensor with this amax nor lets it underflow.
  /// A tensor that it does not fit takes the scale of its own amax.
  OTTAVA_INLINE static bool fits(float basis, float amax) {
    return amax <= basis && basis <= amax * kMostHeadroom;
  }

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

/// A tensor that was cast under its history's scale before its amax was known.
struct DelayedCast {
  const float* history = nullptr;  ///< a History's state; null for an absent cast
  float* basis = nullptr;          ///< holds the amax that the cast measured
  float* amax = nullptr;           ///< may be null; see CastOptions
  bool accumulate_amax = false;

  /// Passes the amax on, and leaves in `basis` what the scale must come from. False if that is not
  /// the history, so that the tensor must be cast again.
  [[nodiscard]] OTTAVA_INLINE bool verify() const {
    if (history == nullptr) return true;
    const float measured = *basis;
    if (amax != nullptr) {
      *amax = float_of(larger(bits_of(measured), accumulate_amax ? bits_of(*amax) : 0));
    }
    const bool fits = History::fits(history[History::kBasis], measured);
    if (fits) *basis = history[History::kBasis];
    return fits;
  }
};

}  // namespace ottava
