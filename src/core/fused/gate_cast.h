// The gate with FP8 results, for a device that has the kernel.
#pragma once

#include <optional>
#include <span>

#include "ottava/backend/fused.h"
#include "ottava/cast.h"

namespace ottava::fused {

/// Whether the gate's kernel can cast a result of this job itself. If not, the caller runs the
/// plain gate and then `cast`, which takes every format and block.
bool casts_in_gate(const Context& context, const std::optional<CastSpec>& spec, const GateJob& job);

/// The arguments of `cast`, apart from the input, which is never stored.
struct GateResult {
  CastSpec spec;
  Quantized out;
  Quantized out_t;
  CastOptions options;  ///< with no basis, column sums or skip
};

/// Runs the gate that `job` describes, and casts its results. Backward, `job.hidden.values` is the
/// gradient, and `gradients` are gate's and up's, or one with the columns of both.
void gate_and_cast(const Context& context, const GateJob& job, const GateResult& hidden,
                   std::span<const GateResult> gradients = {});

}  // namespace ottava::fused
