// The two steps that every layer is made of: cast a tensor by its role, and run the GEMM of a role.
//
// Plain, fused and grouped layers take them through linear.h. Call them directly for a pass that
// communicates between them, as sequence parallelism does.
#pragma once

#include "ottava/cast.h"
#include "ottava/matmul.h"
#include "ottava/recipe.h"

namespace ottava {

/// What the casts of one layer share.
struct LayerScope {
  const Recipe& recipe;
  Matrix state;      ///< for a delayed recipe: fp32, with a History's row for each Role
  size_t index = 0;  ///< tells an Observer which of several layers that run together this is
};

/// X, W or dY on its way to a GEMM, with any work that the kernel which made it has done already.
struct CastSource {
  CastSource() = default;
  CastSource(const Matrix& matrix) : values(matrix) {}  // NOLINT(google-explicit-constructor)

  /// Values with the amax of each block, and of each block of their transpose. Either may be
  /// absent. They spare the cast one read of the values.
  static CastSource measured(const Matrix& values, const Matrix& amax, const Matrix& amax_t = {});

  /// A tensor that its producer has cast, in one orientation or both. `shape` needs no data.
  static CastSource already_cast(const Matrix& shape, const Quantized& codes,
                                 const Quantized& codes_t = {});

  Matrix values;
  Matrix amax;
  Matrix amax_t;
  Quantized codes;
  Quantized codes_t;
};

/// An Operand that owns its memory, if it needed any.
struct OwnedOperand : Operand {
  Buffer memory;
};

/// Which orientations of a tensor the GEMMs will take.
struct CastRequest {
  bool direct = false;
  bool transposed = false;
  Quantized saved_t;    ///< with `direct` alone: also receives the transpose, for a later pass
  CastOptions options;  ///< for an amax or column sums; the step fills in the rest
};

struct CastResult {
  OwnedOperand direct;
  OwnedOperand transposed;
};

/// Row `role` of a layer's delayed-scaling state, or null for a recipe without one.
float* history_state(const Recipe& recipe, const Matrix& state, Role role);

/// `options` with the role's history, and with the names that an Observer needs.
CastOptions role_options(const LayerScope& layer, Role role, CastOptions options = {});

/// `cast` as the recipe says for this role, into the caller's memory.
void cast_role(const Context& context, const LayerScope& layer, Role role, const Matrix& values,
               const Quantized& out, const Quantized& out_t, const CastOptions& options = {});

/// Makes the operands of a role, in one read and in scratch memory. An orientation that is not
/// requested, or that the recipe keeps in high precision, comes back as a view of the values.
CastResult cast_operands(const Context& context, const LayerScope& layer, Role role,
                         const CastSource& source, const CastRequest& request);

/// out = a * b^T as a layer's fprop, dgrad or wgrad, by `gemm` or else by `matmul`. The role
/// decides `options.fast`: only fprop accumulates fast.
void run_gemm_role(const Context& context, GemmRole role, const Operand& a, const Operand& b,
                   const Matrix& out, GemmOptions options, const GemmFunction& gemm = {});

}  // namespace ottava
