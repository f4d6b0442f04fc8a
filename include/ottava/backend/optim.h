// The optimizer's jobs, under the rules of jobs.h. Lists are on the host, and may hold
// tensors without elements. Every result is the same on all devices, bit for bit.
#pragma once

#include <span>

#include "ottava/optim/adamw.h"

namespace ottava::optim {

// The order of the squared norm's sum, on every device. Each tensor is cut into tiles. Element i
// of a tile is added, in fp32, to accumulator i % kNormLanes, and the accumulators are folded in
// halves. The tiles' results are summed in the same way, in fp64.
inline constexpr int64_t kNormTile = 16384;
inline constexpr int kNormLanes = 256;

/// *total += weight * the sum of the gradients' squares, in the order that kNormTile describes.
struct SquaredNormJob {
  static constexpr const char* kName = "squared norm";
  std::span<const Gradient> gradients;
  double weight = 1.0;
  double* total = nullptr;
};

struct StepStatusJob {
  static constexpr const char* kName = "step status";
  StepCheck step_check;
};

/// Each way to store a parameter has an update kernel of its own, under this name.
template <class Parameter>
inline constexpr const char* kUpdateJobName = nullptr;
template <>
inline constexpr const char* kUpdateJobName<Dense> = "update dense parameters";
template <>
inline constexpr const char* kUpdateJobName<WithMaster> = "update parameters with master weights";

/// One AdamW step for each tensor, or nothing if the StepStatus says to skip.
template <class Parameter>
struct UpdateJob {
  static constexpr const char* kName = kUpdateJobName<Parameter>;
  std::span<const Update<Parameter>> updates;
  Settings settings;
  /// In a measure pass the store is shown the new values, and no moment or step count changes.
  bool measure_pass = false;
};

/// encode_moments or decode_moments.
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
