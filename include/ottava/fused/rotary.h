// Rotary positions as Llama has them: channel i of a head turns together with channel i + size / 2.
#pragma once

#include "ottava/context.h"

namespace ottava::fused {

/// Two channels that turn together, or their factors.
struct Pair {
  float first;
  float second;
};

/// out = input * cos + (-second half, first half) * sin, in fp32 and rounded once; or the gradient
/// of that. All matrices have one dtype. A kernel gets them with contiguous rows, and not empty.
struct RotaryJob {
  static constexpr const char* kName = "rotary";
  Matrix input;  ///< a row for each token, with its heads side by side
  Matrix cos;    ///< a row of a head's size for each position; token t takes row t % cos.rows
  Matrix sin;
  Matrix out;
  bool backward = false;

  [[nodiscard]] OTTAVA_INLINE Pair turn(Pair x, Pair cosine, Pair sine) const {
    const Pair across = backward ? Pair{sine.second, -sine.first} : Pair{-sine.first, sine.second};
    return {x.first * cosine.first + x.second * across.first,
            x.second * cosine.second + x.first * across.second};
  }
};

/// Checks the job and runs it. `out` is row-major.
void rotate(const Context& context, RotaryJob job);

}  // namespace ottava::fused
