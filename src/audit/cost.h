// What FP8 costs a GEMM, from the samples that were kept of its operands.
#pragma once

#include "audit/measures.h"
#include "audit/samples.h"
#include "ottava/grouped.h"

namespace ottava::audit {

struct Cost {
  Deviation deviation;  ///< from the GEMM of the unquantised operands
  Energy folding;
  bool is_partial = false;  ///< an FP8 operand's source is not known, so it stood for itself
};

/// `terms` and `out` hold the values of the GEMM's arguments.
Cost measure_cost(const Context& context, const Samples& samples, const GemmCall& call,
                  const Terms& terms, const Values& out);
Cost measure_cost(const Context& context, const Samples& samples, const GroupedGemm& gemm,
                  std::span<const int32_t> ends, const Terms& terms, const Values& out);

}  // namespace ottava::audit
