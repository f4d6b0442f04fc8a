// An optimizer's update is a rule, which says how far each element moves, and a store, which says
// how the parameter is held. Any rule works with any store, one run (see run.h) at a time.
//
// A rule, such as AdamWRule, has:
//   count()                         the tensor's number of elements
//   open(extent)                    locates its own state for a run, and prefetches the gradient
//   advance(state, extent, ...)     moves that state on, and fills each element's step and seed
//   decay()                         what a value is multiplied by before its step is subtracted
//   largest_step(extent)            a bound on the steps, found without reading the gradient
//   is_measuring()                  true in a measure pass, where `advance` changes no state
//
// A store, such as DenseStore, MasterStore or PackedStore, has:
//   prefetch(extent)                a hint that `load` will follow
//   load(extent, values)            the values in fp32
//   store(extent, values, seeds)    rounds the new values and writes them
//
// A store whose scales depend on the new values is updated twice: a measure pass finds the scales,
// and a second pass computes the same values and stores them.
#pragma once

#include <cmath>

#include "kernels/optim/run.h"

namespace ottava::optim {

/// Whether a store has `can_skip(rule, extent)`, which spares most runs their measure pass.
template <class Store>
inline constexpr bool kSkipsMeasuring = requires {
  requires Store::kSkipsMeasuring;
};

/// Updates the run that starts at element `first`.
template <class Lanes, class Rule, class Store>
OTTAVA_INLINE void update_run(const Rule& rule, const Store& store, int64_t first) {
  const Extent extent = Extent::at<Lanes>(first, rule.count());
  if constexpr (kSkipsMeasuring<Store>) {
    if (rule.is_measuring() && store.template can_skip<Lanes>(rule, extent)) return;
  }
  const auto rule_state = rule.template open<Lanes>(extent);
  store.template prefetch<Lanes>(extent);

  Floats<Lanes> steps;
  Seeds<Lanes> seeds;
  rule.template advance<Lanes>(rule_state, extent, steps, seeds);

  Floats<Lanes> weights;
  store.template load<Lanes>(extent, weights);
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    seeds[i] ^= bits_of(weights[i]);  // fresh noise even where the gradient is always the same
    weights[i] = fmaf(weights[i], rule.decay(), -steps[i]);
  }
  store.template store<Lanes>(extent, weights, seeds);
}

}  // namespace ottava::optim
