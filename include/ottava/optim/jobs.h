// The optimizer's jobs, under the contract of ottava/jobs.h. Lists are on the host, and may hold
// tensors without elements. Every result is the same on all devices, bit for bit.
#pragma once

#include <span>

#include "ottava/optim/update.h"

namespace ottava::optim {

/// *total += weight * the sum of the gradients' squares, in the order that kNormTile describes.
struct SquaredNormJob {
  static constexpr const char* kName = "squared norm";
  std::span<const Gradient> gradients;
  double weight = 1.0;
  double* total = nullptr;
};

struct JudgeJob {
  static constexpr const char* kName = "judge step";
  Judgement judgement;
};

/// begin_update and update_run over all tensors, or nothing if the verdict is to skip.
template <class Parameter>
struct UpdateJob {
  static constexpr const char* kName = Parameter::kUpdateJob;
  std::span<const Update<Parameter>> updates;
  Settings settings;
};

/// encode_run or decode_run over one tensor.
struct RecodeJob {
  static constexpr const char* kName = "recode moments";
  MomentValues moments;  ///< not empty
  States states = States::kFp8;
  bool encode = false;
};

struct AccumulateJob {
  static constexpr const char* kName = "accumulate gradient";
  Accumulation accumulation;
};

}  // namespace ottava::optim
