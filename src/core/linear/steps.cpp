// The steps that every kind of layer shares.
#include "ottava/steps.h"
#include "ottava/backend/error.h"

namespace ottava {

CastSource CastSource::measured(const Matrix& values, const Matrix& amax, const Matrix& amax_t) {
  CastSource source(values);
  source.amax = amax;
  source.amax_t = amax_t;
  return source;
}

CastSource CastSource::already_cast(const Matrix& shape, const Quantized& codes,
                                    const Quantized& codes_t) {
  CastSource source(shape);
  source.codes = codes;
  source.codes_t = codes_t;
  return source;
}

float* history_state(const Recipe& recipe, const Matrix& state, Role role) {
  if (!recipe.is_delayed()) return nullptr;
  const int64_t cols = History::kEntries + recipe.history.length;
  require(state && state.dtype == DType::kF32 && state.rows == kRoleCount && state.cols == cols &&
              state.col_stride == 1 && state.row_stride >= cols,
          "this delayed recipe needs a contiguous float32 state of shape (3, ", cols, ")");
  return state.at<float>(role, 0);
}

CastOptions role_options(const LayerScope& layer, Role role, CastOptions options) {
  options.history = history_state(layer.recipe, layer.state, role);
  options.role = role;
  options.layer = layer.index;
  return options;
}

void cast_role(const Context& context, const LayerScope& layer, Role role, const Matrix& values,
               const Quantized& out, const Quantized& out_t, const CastOptions& options) {
  // A role in high precision has no codes, but its column sums still come from the cast's kernel.
  const CastSpec spec = layer.recipe.cast_of(role).value_or(CastSpec{});
  cast(context, values, spec, out, out_t, role_options(layer, role, options));
}

CastResult cast_operands(const Context& context, const LayerScope& layer, Role role,
                         const CastSource& source, const CastRequest& request) {
  const Matrix& values = source.values;
  const auto operand = [](const Quantized& codes, const Buffer& memory, const Matrix& otherwise) {
    return OwnedOperand{codes ? Operand(codes) : Operand(otherwise), memory};
  };
  if (source.codes || source.codes_t) {
    return {operand(source.codes, {}, values), operand(source.codes_t, {}, values.t())};
  }

  const std::optional<CastSpec>& spec = layer.recipe.cast_of(role);
  ScratchOperand codes;
  ScratchOperand codes_t;
  if (spec && request.direct) codes = {context, values.rows, values.cols, *spec};
  if (spec && request.transposed) codes_t = {context, values.cols, values.rows, *spec};
  if ((spec && (request.direct || request.transposed)) || request.options.column_sums) {
    CastOptions options = request.options;
    // A delayed cast starts from its history, and measures the tensor itself.
    if (!layer.recipe.is_delayed(role)) {
      options.basis = source.amax;
      options.basis_t = source.amax_t;
    }
    cast_role(context, layer, role, values, codes, request.saved_t ? request.saved_t : codes_t,
              options);
  }
  return {operand(codes, codes.buffer, values), operand(codes_t, codes_t.buffer, values.t())};
}

void run_gemm_role(const Context& context, GemmRole role, const Operand& a, const Operand& b,
                   const Matrix& out, GemmOptions options, const GemmFunction& gemm) {
  options.role = role;
  options.fast = role == GemmRole::kFprop;
  if (gemm) return gemm(a, b, out, options);
  matmul(context, a, b, out, options);
}

}  // namespace ottava
