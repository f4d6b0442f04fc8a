// Watching casts and GEMMs as they happen. Set Context::observer to use one.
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
struct GemmCall {
  Operand a;
  Operand b;
  Matrix out;
  GemmOptions options;
};

/// Stands around each cast and GEMM, and calls `work` once to have it done. Code that makes
/// FP8 operands or GEMMs with a kernel of its own reports them here in the same way.
class Observer {
 public:
  using Work = std::function<void()>;

  virtual ~Observer() = default;

  virtual void cast(const Context& context, const CastCall& call, const Work& work) = 0;
  virtual void matmul(const Context& context, const GemmCall& call, const Work& work) = 0;
  /// Follows the `matmul` of each of a GEMM's groups, which have GemmOptions::is_group set.
  virtual void after_groups(const Context& /*context*/, const GroupedGemm& /*gemm*/,
                            std::span<const int32_t> /*ends*/) {}
};

}  // namespace ottava
