// The AdamW update: torch.optim.AdamW's arithmetic in fp32, between a decode and an encode.
#pragma once

#include "ottava/optim/gradient.h"
#include "ottava/optim/moments.h"
#include "ottava/optim/roots.h"

namespace ottava::optim {

/// What the tensors of one parameter group share in one step.
struct Settings {
  double lr = 1e-3;
  const float* device_lr = nullptr;  ///< replaces `lr`, so that a CUDA graph can see it change
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  States states = States::kFp8;
  const Verdict* verdict = nullptr;
  bool rehearsal = false;  ///< the parameter is given its new values, but the state stays as it is
};

/// All that a step needs of one tensor, apart from the parameter itself.
struct Slot {
  Gradient gradient;
  void* moments = nullptr;  ///< see StateLayout
  int64_t* step = nullptr;  ///< updates so far
  uint32_t offset = 0;      ///< of this shard in the whole parameter; see noise_key
  bool offloaded = false;   ///< `moments` is in pinned host memory
};

/// `Parameter` is how the parameter is stored; see Dense.
template <class Parameter>
struct Update {
  Parameter parameter;
  Slot slot;
};

/// Whether it has a `can_skip`, which spares most runs their rehearsal.
template <class Parameter>
inline constexpr bool kSkipsRehearsals = requires {
  requires Parameter::kSkipsRehearsals;
};

/// The numbers of one tensor's update.
struct Coefficients {
  float gradient_factor;
  float first_decay;
  float first_rate;
  float second_decay;
  float second_rate;
  float root_correction;
  float eps;
  float weight_decay;
  float step_size;
  float reach_of_mean;  ///< see largest_step
  float reach_of_gradient;
  uint32_t noise_key;
  bool amsgrad;
  bool rehearsal;
};

/// By squaring, which rounds alike on every device; pow does not.
OTTAVA_INLINE double integer_power(double base, uint64_t exponent) {
  double result = 1.0;
  for (; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result *= base;
    base *= base;
  }
  return result;
}

/// Gradients too small to lift a root to kLowestRoot leave no second moment, so under a smaller
/// eps than this they would be divided by almost nothing.
OTTAVA_INLINE double lowest_eps(const Settings& settings) {
  if (settings.states == States::kFp32) return 0.0;
  return float_of(kLowestRoot) / sqrt(1.0 - settings.beta2);
}

/// Counts the update in `*slot.step`. Call it once for each tensor, unless the step is skipped.
OTTAVA_INLINE Coefficients begin_update(const Settings& settings, const Slot& slot) {
  const uint64_t step = static_cast<uint64_t>(*slot.step) + 1;
  if (!settings.rehearsal) *slot.step = static_cast<int64_t>(step);
  const double lr = settings.device_lr == nullptr ? settings.lr : *settings.device_lr;
  const float factor = slot.gradient.factor() * settings.verdict->multiplier;
  const double root_correction = 1.0 / sqrt(1.0 - integer_power(settings.beta2, step));
  const double step_size = lr / (1.0 - integer_power(settings.beta1, step));
  const double reach = fabs(step_size) / root_correction;
  return {
      .gradient_factor = settings.maximize ? -factor : factor,
      .first_decay = static_cast<float>(settings.beta1),
      .first_rate = static_cast<float>(1.0 - settings.beta1),
      .second_decay = static_cast<float>(settings.beta2),
      .second_rate = static_cast<float>(1.0 - settings.beta2),
      .root_correction = static_cast<float>(root_correction),
      .eps = static_cast<float>(smaller(larger(settings.eps, lowest_eps(settings)), 0x1p120)),
      .weight_decay = static_cast<float>(1.0 - lr * settings.weight_decay),
      .step_size = static_cast<float>(step_size),
      .reach_of_mean = static_cast<float>(reach * settings.beta1 / sqrt(settings.beta2)),
      .reach_of_gradient =
          static_cast<float>(reach * (1.0 - settings.beta1) / sqrt(1.0 - settings.beta2)),
      .noise_key = noise_key(step, slot.offset),
      .amsgrad = settings.amsgrad,
      .rehearsal = settings.rehearsal,
  };
}

/// Updates the run that starts at element `first`. The parameter moves by the moments as they are
/// before rounding, so a rounding error shows only in later steps.
template <class S, class Lanes, class Parameter>
OTTAVA_INLINE void update_run(const Update<Parameter>& update, const Coefficients& with,
                              int64_t first) {
  const Slot& slot = update.slot;
  const Extent extent = Extent::at<Lanes>(first, slot.gradient.count);
  if constexpr (kSkipsRehearsals<Parameter>) {
    if (with.rehearsal && update.parameter.template can_skip<S, Lanes>(slot, with, extent)) return;
  }
  const MomentRun<S, Lanes> stored(slot.moments, {slot.gradient.count, with.amsgrad}, extent);
  slot.gradient.values.prefetch<Lanes>(extent);
  update.parameter.template prefetch<Lanes>(extent);

  Floats<Lanes> mean;
  Floats<Lanes> second;
  Floats<Lanes> gradients;
  stored.load(mean, second);
  slot.gradient.values.load<Lanes>(extent, gradients);

  Floats<Lanes> root;
  Seeds<Lanes> seeds;
  uint32_t key = with.noise_key + static_cast<uint32_t>(first) * kGoldenRatio;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    const float gradient = gradients[i] * with.gradient_factor;
    const float square = fmaf(with.second_rate * gradient, gradient,
                              stored.square_of(second[i]) * with.second_decay);
    mean[i] = fmaf(with.first_rate, gradient, mean[i] * with.first_decay);
    root[i] = kHasCodecs<S> ? square_root(square) : sqrtf(square);
    second[i] = stored.hold(square, root[i]);
    seeds[i] = noise_seed(key + bits_of(gradient), 0);
    key += kGoldenRatio;  // the next element's, without a multiplication
  }

  if (with.amsgrad) {
    Floats<Lanes> peak;
    stored.load_peak(peak);
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      peak[i] = larger(peak[i], second[i]);
      root[i] = stored.root_of(peak[i]);
    }
    if (!with.rehearsal) stored.store_peak(peak, seeds);
  }

  Floats<Lanes> steps;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    const float divisor = fmaf(root[i], with.root_correction, with.eps);
    const float move = with.step_size * mean[i];
    steps[i] = kHasCodecs<S> ? move * reciprocal(divisor) : move / divisor;  // see lowest_eps
  }
  if (!with.rehearsal) stored.store(mean, second, seeds);  // which frees their registers

  Floats<Lanes> weights;
  update.parameter.template load<Lanes>(extent, weights);
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    seeds[i] ^= bits_of(weights[i]);  // fresh noise even where the gradient is always the same
    weights[i] = fmaf(weights[i], with.weight_decay, -steps[i]);
  }
  update.parameter.template store<Lanes>(extent, weights, seeds);
}

}  // namespace ottava::optim
