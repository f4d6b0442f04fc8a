// What FP8 costs a product, from the samples that were kept of its operands.
#pragma once

#include "core/measures.h"
#include "core/samples.h"
#include "ottava/grouped.h"

namespace ottava::audit {

struct Cost {
  Deviation deviation;  ///< from the product of the unquantised operands
  Energy folding;
  bool is_partial = false;  ///< an FP8 operand's source is not known, so it stood for itself
};

/// `terms` and `out` hold the values of the product's arguments.
Cost measure_cost(const Context& context, const Samples& samples, const ProductCall& call,
                  const Terms& terms, const Values& out);
Cost measure_cost(const Context& context, const Samples& samples, const GroupedProduct& product,
                  std::span<const int32_t> ends, const Terms& terms, const Values& out);

}  // namespace ottava::audit
