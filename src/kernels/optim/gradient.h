// The arithmetic on gradients: their norm, a step's status, and accumulation in scaled fp16.
#pragma once

#include <cmath>

#include "kernels/optim/dense_store.h"
#include "ottava/backend/optim.h"
#include "ottava/scale.h"

namespace ottava::optim {

/// What a tile adds to the squared norm. `sum(c)` adds the squares of c times its values in fp32.
/// A loss scale grows for as long as the values are finite, so their squares may overflow. The tile
/// is then summed again under a small factor.
template <class Sum>
OTTAVA_INLINE double scaled_squares(const Gradient& gradient, const Sum& sum) {
  double squares = sum(1.0F);
  if (squares == INFINITY) squares = 0x1p144 * sum(0x1p-72F);
  return static_cast<double>(gradient.factor()) * gradient.factor() * squares;
}

/// What compute_step_status runs, on one thread.
OTTAVA_INLINE void decide_step(const StepCheck& step) {
  const double unscale = step.loss_scale == nullptr ? 1.0 : 1.0 / *step.loss_scale;
  const double norm = sqrt(*step.squared_norm) * unscale;
  const bool skip = !(norm < 0x1.FFp63) || (step.overflow != nullptr && *step.overflow != 0.0F);
  const double clip = smaller(1.0, step.max_norm / (norm + 1e-6));
  *step.status = {static_cast<float>(norm), static_cast<float>(unscale * clip), skip ? 1.0F : 0.0F};
  if (step.skips == nullptr) return;
  *step.skips = {step.skips->total + (skip ? 1 : 0), skip ? step.skips->in_a_row + 1 : 0};
}

// An Accumulation takes two passes: measure_sum finds the sum's range, and write_sum stores it.

OTTAVA_INLINE float old_scale(const Accumulation& sum) { return sum.overwrite ? 0.0F : *sum.scale; }

OTTAVA_INLINE float sum_scale(uint32_t amax_bits) {
  return Scaling{ScaleRule::kPow2, 32768.0F}.scale(float_of(amax_bits));
}

template <class Lanes>
OTTAVA_INLINE void add_run(const Accumulation& sum, Extent extent, float from_scale,
                           Floats<Lanes>& sums) {
  const auto held = Lanes::read(sum.data + extent.first, sum.overwrite ? 0 : extent.count);
  load_dense<Lanes>(sum.addend, extent, sums);
  const float weight = sum.alpha;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    sums[i] = to_float(held[i]) * from_scale + weight * sums[i];
  }
}

/// Returns the bits of the largest finite magnitude. NaN and infinity stay in their own elements.
template <class Lanes>
OTTAVA_INLINE uint32_t measure_sum(const Accumulation& sum, int64_t first, float from_scale) {
  Floats<Lanes> sums;
  add_run<Lanes>(sum, Extent::at<Lanes>(first, sum.count), from_scale, sums);
  // One more in the exponent makes a non-finite magnitude negative.
  constexpr uint32_t kCarry = 1U << 23;
  int32_t top = kCarry;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    top = larger(top, static_cast<int32_t>(magnitude_bits(sums[i]) + kCarry));
  }
  return top - kCarry;
}

template <class Lanes>
OTTAVA_INLINE void write_sum(const Accumulation& sum, int64_t first, float from_scale,
                             float to_scale) {
  const Extent extent = Extent::at<Lanes>(first, sum.count);
  const float multiplier = multiplier_of(to_scale);
  Floats<Lanes> sums;
  add_run<Lanes>(sum, extent, from_scale, sums);
  Run<F16, Lanes::kCount> rounded;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    rounded[i].bits = from_float<F16>(sums[i] * multiplier).bits;
  }
  Lanes::write(sum.data + first, rounded, extent.count);
}

}  // namespace ottava::optim
