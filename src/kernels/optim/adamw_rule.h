// AdamW's update rule: torch.optim.AdamW's arithmetic in fp32, between a decode of the moments and
// their encode. It does not know how the parameter is stored.
#pragma once

#include "kernels/optim/dense_store.h"
#include "kernels/optim/moments.h"
#include "kernels/optim/roots.h"

namespace ottava::optim {

/// The coefficients of one tensor's update, worked out once for all its elements.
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
  bool measure_pass;
};

/// Raises to a power by squaring, which rounds alike on every device; pow does not.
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

/// Counts the update in `*state.step`. Call it once for each tensor, unless the step is skipped.
OTTAVA_INLINE Coefficients begin_update(const Settings& settings, const ParameterState& state,
                                        bool measure_pass) {
  const uint64_t step = static_cast<uint64_t>(*state.step) + 1;
  if (!measure_pass) *state.step = static_cast<int64_t>(step);
  const double lr = settings.device_lr == nullptr ? settings.lr : *settings.device_lr;
  const float factor = state.gradient.factor() * settings.status->multiplier;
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
      .noise_key = noise_key(step, state.offset),
      .amsgrad = settings.amsgrad,
      .measure_pass = measure_pass,
  };
}

/// The rule (see update.h) for one tensor, whose moments are stored as `S`.
template <class S>
struct AdamWRule {
  const ParameterState& state;
  const Coefficients& with;

  [[nodiscard]] OTTAVA_INLINE int64_t count() const { return state.gradient.count; }
  [[nodiscard]] OTTAVA_INLINE bool is_measuring() const { return with.measure_pass; }
  [[nodiscard]] OTTAVA_INLINE float decay() const { return with.weight_decay; }

  /// Locates the moments of a run, and starts to fetch its gradient.
  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE MomentRun<S, Lanes> open(Extent extent) const {
    const MomentRun<S, Lanes> stored(state.moments, {state.gradient.count, with.amsgrad}, extent);
    prefetch_dense<Lanes>(state.gradient.values, extent);
    return stored;
  }

  /// Advances the moments of a run, and gives each element's step and its seed for rounding. The
  /// step comes from the moments before they are rounded, so that error shows only in later steps.
  template <class Lanes>
  OTTAVA_INLINE void advance(const MomentRun<S, Lanes>& stored, Extent extent, Floats<Lanes>& steps,
                             Seeds<Lanes>& seeds) const {
    Floats<Lanes> mean;
    Floats<Lanes> second;
    Floats<Lanes> gradients;
    stored.load(mean, second);
    load_dense<Lanes>(state.gradient.values, extent, gradients);

    Floats<Lanes> root;
    uint32_t key = with.noise_key + static_cast<uint32_t>(extent.first) * kGoldenRatio;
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
      if (!with.measure_pass) stored.store_peak(peak, seeds);
    }

    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      const float divisor = fmaf(root[i], with.root_correction, with.eps);
      const float move = with.step_size * mean[i];
      steps[i] = kHasCodecs<S> ? move * reciprocal(divisor) : move / divisor;  // see lowest_eps
    }
    if (!with.measure_pass) stored.store(mean, second, seeds);  // this frees their registers
  }

  /// An upper bound on each finite step of a run, whatever the gradient, from the scales of its
  /// moments alone. It is infinity or NaN where no bound is known.
  ///
  /// The new root is at least sqrt(beta2) times the old one, in whose units the first moment is
  /// held, and at least sqrt(1 - beta2) times the gradient. Where a square underflows, lowest_eps
  /// divides by more than the root would have.
  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE float largest_step(Extent extent) const {
    if constexpr (kHasCodecs<S>) {
      if (with.amsgrad) return float_of(kInfinityBits);  // its root is capped
      using Codec = typename S::First;
      const MomentOffsets<S> offsets{state.gradient.count, with.amsgrad};
      const auto* scales = reinterpret_cast<const typename Codec::Scale*>(
          static_cast<const std::byte*>(state.moments) + offsets.scales_at(0));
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
};

}  // namespace ottava::optim
