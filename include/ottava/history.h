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
};

}  // namespace ottava
