// Gradients: their norm, the decision whether to take a step, and accumulation in scaled fp16.
#pragma once

#include <cmath>
#include <span>

#include "ottava/context.h"

namespace ottava::optim {

/// Contiguous fp32, bf16 or fp16 elements: a gradient, or an ordinary parameter.
struct Dense {
  void* data = nullptr;
  DType dtype = DType::kF32;
};

/// The gradient is `values` times `*scale`.
struct Gradient {
  Dense values;
  const float* scale = nullptr;  ///< null stands for one
  int64_t count = 0;

  [[nodiscard]] OTTAVA_INLINE float factor() const { return scale == nullptr ? 1.0F : *scale; }
};

/// *total += weight * the gradients' squared norm. Give a gradient that n ranks hold weight 1/n.
void add_squared_norm(const Context& context, std::span<const Gradient> gradients, double weight,
                      double* total);

/// What the device decides once a step from the gradients' norm, and every update then reads.
struct StepStatus {
  float norm = 0.0F;        ///< the norm of the unscaled gradients, before clipping
  float multiplier = 1.0F;  ///< unscales and clips the gradients
  float skip = 0.0F;        ///< not zero if the step must change nothing
};

/// How many steps have been skipped.
struct SkipCounts {
  int64_t total = 0;
  int64_t in_a_row = 0;
};

/// The arguments of compute_step_status. Its pointers are the device's.
struct StepCheck {
  const double* squared_norm = nullptr;
  const float* loss_scale = nullptr;  ///< the gradients carry this factor; null stands for one
  const float* overflow = nullptr;    ///< the step is skipped unless this is null or zero
  double max_norm = INFINITY;
  StepStatus* status = nullptr;  ///< receives the result
  SkipCounts* skips = nullptr;   ///< is brought up to date, unless it is null
};

/// Clips as torch.nn.utils.clip_grad_norm_ does, and skips a step whose squared norm is not finite
/// in fp32, since it could make a second moment infinite.
void compute_step_status(const Context& context, const StepCheck& step_check);

/// data * scale = data * scale + alpha * addend, added in fp32, under a new power-of-two scale.
struct Accumulation {
  F16* data = nullptr;
  float* scale = nullptr;
  Dense addend;
  int64_t count = 0;
  float alpha = 1.0F;
  bool overwrite = false;  ///< start from zero, and read neither `data` nor `scale`
};

void accumulate(const Context& context, const Accumulation& accumulation);

}  // namespace ottava::optim
