// Watching casts and products as they happen. Set Context::observer to use one.
#pragma once

#include <functional>

#include "ottava/cast.h"
#include "ottava/grouped.h"
#include "ottava/matmul.h"

namespace ottava {

/// The arguments of `cast`.
struct CastCall {
  Matrix input;
  CastSpec spec;
  Quantized out;
  Quantized out_t;
  CastOptions options;
};

/// The arguments of `matmul`.
struct ProductCall {
  Operand a;
  Operand b;
  Matrix out;
  ProductOptions options;
};

/// Stands around each cast and product, and calls `work` once to have it done. Code that makes
/// FP8 operands or products with a kernel of its own reports them here in the same way.
class Observer {
 public:
  using Work = std::function<void()>;

  virtual ~Observer() = default;

  virtual void cast(const Context& context, const CastCall& call, const Work& work) = 0;
  virtual void matmul(const Context& context, const ProductCall& call, const Work& work) = 0;
  /// Follows the `matmul` of each of a product's groups, which have ProductOptions::is_group set.
  virtual void after_groups(const Context& /*context*/, const GroupedProduct& /*product*/,
                            std::span<const int32_t> /*ends*/) {}
};

}  // namespace ottava
