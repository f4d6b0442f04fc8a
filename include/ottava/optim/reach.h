// How far one AdamW update can move an element, from its block's scale alone.
#pragma once

#include "ottava/optim/update.h"

namespace ottava::optim {

/// An upper bound on each finite step that update_run takes in a run, weight decay apart, whatever
/// the gradient. Infinity or NaN where none is known.
///
/// The new root is at least sqrt(beta2) times the old one, in whose units the first moment is held,
/// and at least sqrt(1 - beta2) times the gradient. Where a square underflows, lowest_eps divides
/// by more than the root would have.
template <class S, class Lanes>
OTTAVA_INLINE float largest_step(const Slot& slot, const Coefficients& with, Extent extent) {
  if constexpr (kHasCodecs<S>) {
    if (with.amsgrad) return float_of(kInfinityBits);  // its root is capped
    using Codec = typename S::First;
    const StateLayout<S> layout{slot.gradient.count, with.amsgrad};
    const auto* scales = reinterpret_cast<const typename Codec::Scale*>(
        static_cast<const std::byte*>(slot.moments) + layout.scales_at(0));
    uint32_t scale = 0;
    for (int lane = 0; lane < Lanes::kCount && lane < extent.count; lane += S::kBlock) {
      const uint64_t block = static_cast<uint64_t>(extent.first + lane) / S::kBlock;
      scale = larger(scale, magnitude_bits(to_float(scales[block])));
    }
    return with.reach_of_mean * (Codec::kTop * float_of(scale)) + with.reach_of_gradient;
  } else {
    return float_of(kInfinityBits);
  }
}

}  // namespace ottava::optim
