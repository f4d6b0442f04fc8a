// RoPE's arithmetic for one pair of channels.
#pragma once

#include "ottava/backend/fused.h"

namespace ottava::fused {

/// Two channels that rotate together, or their cosines or sines.
struct Pair {
  float first;
  float second;
};

OTTAVA_INLINE Pair rotate_pair(const RopeJob& job, Pair x, Pair cosine, Pair sine) {
  const Pair across =
      job.backward ? Pair{sine.second, -sine.first} : Pair{-sine.first, sine.second};
  return {x.first * cosine.first + x.second * across.first,
          x.second * cosine.second + x.first * across.second};
}

}  // namespace ottava::fused
