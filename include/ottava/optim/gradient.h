// Gradients: their norm, the verdict on a step, and accumulation in scaled fp16.
#pragma once

#include <cmath>

#include "ottava/optim/run.h"
#include "ottava/scale.h"

namespace ottava::optim {

/// The gradient is `values` times `*scale`.
struct Gradient {
  Dense values;
  const float* scale = nullptr;  ///< null stands for one
  int64_t count = 0;

  [[nodiscard]] OTTAVA_INLINE float factor() const { return scale == nullptr ? 1.0F : *scale; }

  /// What a tile adds to the squared norm. `sum(c)` adds the squares of c times its values in fp32.
  /// A loss scale grows for as long as the values are finite, which their squares need not be.
  template <class Sum>
  [[nodiscard]] OTTAVA_INLINE double scaled_squares(const Sum& sum) const {
    double squares = sum(1.0F);
    if (squares == INFINITY) squares = 0x1p144 * sum(0x1p-72F);
    return static_cast<double>(factor()) * factor() * squares;
  }
};

// The order of the squared norm's sum, on every device. Each tensor is cut into tiles. Element i
// of a tile is added, in fp32, to accumulator i % kNormLanes, and the accumulators are folded in
// halves. The tiles' results are summed in the same way, in fp64.
inline constexpr int64_t kNormTile = 16384;
inline constexpr int kNormLanes = 256;

/// What is decided once a step, on the device.
struct Verdict {
  float norm = 0.0F;        ///< of the unscaled gradients, before clipping
  float multiplier = 1.0F;  ///< unscales and clips them
  float skip = 0.0F;        ///< not zero if the step must change nothing
};

struct SkipCounts {
  int64_t total = 0;
  int64_t in_a_row = 0;
};

struct Judgement {
  const double* squared_norm = nullptr;
  const float* loss_scale = nullptr;  ///< the gradients carry this factor; null stands for one
  const float* overflow = nullptr;    ///< the step is skipped unless this is null or zero
  double max_norm = INFINITY;
  Verdict* verdict = nullptr;
  SkipCounts* skips = nullptr;  ///< may be null

  /// Clips as torch.nn.utils.clip_grad_norm_ does. A gradient whose square is beyond fp32, where
  /// it would make the second moment infinite, counts as non-finite.
  OTTAVA_INLINE void pass() const {
    const double unscale = loss_scale == nullptr ? 1.0 : 1.0 / *loss_scale;
    const double norm = sqrt(*squared_norm) * unscale;
    const bool skip = !(norm < 0x1.FFp63) || (overflow != nullptr && *overflow != 0.0F);
    const double clip = smaller(1.0, max_norm / (norm + 1e-6));
    *verdict = {static_cast<float>(norm), static_cast<float>(unscale * clip), skip ? 1.0F : 0.0F};
    if (skips == nullptr) return;
    *skips = {skips->total + (skip ? 1 : 0), skip ? skips->in_a_row + 1 : 0};
  }
};

/// data * scale = data * scale + alpha * addend, added in fp32, under a new power-of-two scale.
/// It takes two passes: `measure` finds the sum's range, and `write` stores it.
struct Accumulation {
  F16* data = nullptr;
  float* scale = nullptr;
  Dense addend;
  int64_t count = 0;
  float alpha = 1.0F;
  bool overwrite = false;  ///< neither `data` nor `scale` is read

  [[nodiscard]] OTTAVA_INLINE float old_scale() const { return overwrite ? 0.0F : *scale; }

  OTTAVA_INLINE static float scale_for(uint32_t amax_bits) {
    return Scaling{ScaleRule::kPow2, 32768.0F}.scale(float_of(amax_bits));
  }

  /// The bits of the largest finite magnitude. NaN and infinity stay in their own elements.
  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE uint32_t measure(int64_t first, float from_scale) const {
    Floats<Lanes> sums;
    add<Lanes>(Extent::at<Lanes>(first, count), from_scale, sums);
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
  OTTAVA_INLINE void write(int64_t first, float from_scale, float to_scale) const {
    const Extent extent = Extent::at<Lanes>(first, count);
    const float multiplier = multiplier_of(to_scale);
    Floats<Lanes> sums;
    add<Lanes>(extent, from_scale, sums);
    Run<F16, Lanes::kCount> rounded;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      rounded[i].bits = from_float<F16>(sums[i] * multiplier).bits;
    }
    Lanes::write(data + first, rounded, extent.count);
  }

 private:
  template <class Lanes>
  OTTAVA_INLINE void add(Extent extent, float from_scale, Floats<Lanes>& sums) const {
    const auto held = Lanes::read(data + extent.first, overwrite ? 0 : extent.count);
    addend.load<Lanes>(extent, sums);
    const float weight = alpha;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      sums[i] = to_float(held[i]) * from_scale + weight * sums[i];
    }
  }
};

}  // namespace ottava::optim
