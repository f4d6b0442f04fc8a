// The jobs between a block's GEMMs, under the rules of jobs.h. Their matrices are not
// empty and have contiguous rows. Every result is the same on every device, bit for bit.
#pragma once

#include "ottava/backend/capabilities.h"
#include "ottava/fused/activation.h"
#include "ottava/fused/norm.h"

namespace ottava::fused {

/// A result, and the amaxes that it raises, so that its cast need not read it twice.
struct Measured {
  Matrix values;
  Matrix amax;         ///< fp32: one for the whole, or a column with one for each row; or absent
  Matrix column_amax;  ///< a contiguous row of fp32, or absent
};

/// A norm sums a row into this many partial sums: column c into number c % kPartialSums, from left
/// to right. It then adds neighbouring partial sums in pairs until one is left.
inline constexpr int kPartialSums = 2048;

struct NormJob {
  static constexpr const char* kName = "rms norm";
  Norm norm;
  Matrix input;
  Measured output;  ///< without column amaxes
};

struct NormBackwardJob {
  static constexpr const char* kName = "rms norm backward";
  static constexpr int kBandRows = 16;
  Norm norm;
  Matrix input;
  Matrix grad_output;
  Matrix grad_input;  ///< of the input's dtype, or absent
  Matrix band_sums;   ///< fp32, or absent: the weight's gradient from each band of rows, top down
};

/// See `rope`.
struct RopeJob {
  static constexpr const char* kName = "rope";
  Matrix input;
  Matrix cos;
  Matrix sin;
  Matrix out;
  bool backward = false;
};

/// hidden = activation(gate) * up. All matrices have one shape and dtype.
struct GateJob {
  static constexpr const char* kName = "gate";
  Activation activation;
  Matrix gate;
  Matrix up;
  Measured hidden;
  /// With these two the job runs backward. `hidden` then starts as its own gradient, and is
  /// overwritten only if `recompute`.
  Measured grad_gate;
  Measured grad_up;
  bool recompute = true;
};

/// Where a result of the gate goes, as a cast of its rounded values under one scale would write it.
struct GateCastTarget {
  Matrix codes;           ///< row-major, with any rows of padding; may be absent
  Matrix codes_t;         ///< the same for the transpose
  float* scales[2] = {};  ///< each receives the scale, or is null
  NativeFormat format = NativeFormat::kE4M3;
  Scaling scaling;
  const float* basis = nullptr;  ///< what the scale comes from; null if the result is unwanted
  /// If present, a first pass raises this from zero to the amax, and `basis` points here too.
  /// Targets that share a scale share this.
  float* measured = nullptr;
  float* amax = nullptr;  ///< if present, it is also raised to the amax
};

/// A GateJob whose results are cast at once, with Capabilities::casts_in_gate. Its inputs have a
/// multiple of 16 columns, and rows that are 16-byte aligned.
struct GateCastJob {
  static constexpr const char* kName = "gate and cast";
  Activation activation;
  Matrix gate;
  Matrix up;
  Matrix grad_hidden;         ///< absent in the forward pass
  GateCastTarget targets[3];  ///< hidden, and in the backward pass the gate's and up's gradients
  const int32_t* skip = nullptr;  ///< if *skip != 0, nothing is written; never with `measured`
};

}  // namespace ottava::fused
