// A layer's casts and GEMMs one by one, for passes that communicate between them.
#include "ottava/backend/error.h"
#include "ottava/cast.h"
#include "ottava/shard.h"
#include "ottava/steps.h"
#include "views.h"

namespace ottava::binding {
namespace {

// The arguments that name one of a layer's casts, checked.
struct RoleCast {
  RoleCast(const TorchContext& context, const std::string& text, int64_t index,
           const OptionalTensor& scale_state)
      : recipe(parse_recipe(text)) {
    require(index >= 0 && index < kRoleCount, "role must be 0, 1 or 2, not ", index);
    role = static_cast<Role>(index);
    const std::optional<CastSpec>& found = recipe.cast_of(role);
    require(found.has_value(), "the recipe keeps this operand in high precision");
    spec = found.value_or(spec);
    state = optional_view(context, scale_state, "the scale state");
  }

  [[nodiscard]] Tensor per_block(const TorchContext& context, const Matrix& matrix,
                                 DType dtype) const {
    return context.empty(
        {Block::count(spec.block.rows, matrix.rows), Block::count(spec.block.cols, matrix.cols)},
        dtype);
  }

  Recipe recipe;
  Role role = kInput;
  CastSpec spec;
  Matrix state;
};

// Returns what the scales of a tensor and of its transpose must come from, for the ranks to agree
// on. The second is empty under one scale.
std::tuple<Tensor, Tensor> operand_bases(Tensor input, const std::string& recipe, int64_t role,
                                         const OptionalTensor& state) {
  const TorchContext context(input);
  const RoleCast operand(context, recipe, role, state);
  const Matrix matrix = rows_view(context, input, "the input");
  Tensor basis = operand.per_block(context, matrix, DType::kF32);
  Tensor basis_t = operand.spec.block.is_whole()
                       ? context.empty({0}, DType::kF32)
                       : operand.per_block(context, matrix.t(), DType::kF32);
  measure_bases(context, matrix, operand.spec,
                history_state(operand.recipe, operand.state, operand.role),
                float_view(context, basis, "the basis"), float_view(context, basis_t, "the basis"));
  return {basis, basis_t};
}

// Returns the codes and scales of each orientation, the amax that a delayed scale records, and the
// fp32 sum of the rows. A result that is not asked for is empty.
std::vector<Tensor> cast_operand(Tensor input, const std::string& recipe, int64_t role,
                                 const OptionalTensor& state, bool direct, bool transposed,
                                 bool sum_rows, const OptionalTensor& basis,
                                 const OptionalTensor& basis_t) {
  const TorchContext context(input);
  const RoleCast operand(context, recipe, role, state);
  const CastSpec& spec = operand.spec;
  const Matrix matrix = rows_view(context, input, "the input");
  std::vector<Tensor> results;
  const auto allocate = [&](bool wanted, const Matrix& shape) {
    const Tensor codes = context.empty({wanted ? shape.rows : 0, shape.cols}, DType::kByte);
    const Tensor scales = wanted ? operand.per_block(context, shape, spec.scale_dtype()) : codes;
    results.insert(results.end(), {codes, scales});
    return wanted ? quantized_view(context, codes, scales, spec, "the result") : Quantized{};
  };
  const auto floats = [&](int64_t count) {
    return float_view(context, results.emplace_back(context.empty({count}, DType::kF32)), "a sum");
  };
  const Quantized out = allocate(direct, matrix);
  const Quantized out_t = allocate(transposed, matrix.t());
  CastOptions options;
  options.amax = static_cast<float*>(floats(spec.scaling.rule == ScaleRule::kDelayed ? 1 : 0).data);
  options.column_sums = floats(sum_rows ? matrix.cols : 0);
  if (basis) options.basis = float_view(context, *basis, "the basis");
  if (basis_t) options.basis_t = float_view(context, *basis_t, "the basis");
  cast_role(context, {operand.recipe, operand.state}, operand.role, matrix, out, out_t, options);
  return results;
}

// `role` is the GemmRole, if this is one of a layer's GEMMs.
void matmul_into(const Tensor& out, const Tensor& a, const OptionalTensor& a_scales,
                 const std::string& a_cast, const Tensor& b_t, const OptionalTensor& b_scales,
                 const std::string& b_cast, const OptionalTensor& bias, ScalarType precision,
                 std::optional<int64_t> role) {
  const TorchContext context(out);
  require(out.dim() == 2 && a.dim() == 2, "the result and the first operand must be matrices");
  require(out.is_contiguous(), "the result must be contiguous");
  const auto operand = [&](const Tensor& data, const OptionalTensor& scales,
                           const std::string& text, int64_t rows, const char* name) {
    const auto spec = text.empty() ? std::nullopt : std::optional(parse_cast(text));
    return operand_of(context, data, scales, rows, a.size(1), spec, name);
  };
  GemmOptions options{.precision = float_dtype(precision, "precision")};
  require(!role || (*role >= 0 && *role < 3), "gemm must be 0, 1 or 2, not ", role.value_or(0));
  options.epilogue.bias = optional_view(context, bias, "the bias");
  const Matrix result = float_view(context, out, "the result");
  const Operand right = operand(b_t, b_scales, b_cast, out.size(1), "the second operand");
  const Operand left = operand(a, a_scales, a_cast, out.size(0), "the first operand");
  if (!role) return matmul(context, left, right, result, options);
  run_gemm_role(context, static_cast<GemmRole>(*role), left, right, result, options);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "operand_bases(Tensor input, str recipe, int role, Tensor? state) -> (Tensor, Tensor)");
  library.def(
      "cast_operand(Tensor input, str recipe, int role, Tensor? state, bool direct, "
      "bool transposed, bool sum_rows, Tensor? basis, Tensor? basis_t) -> Tensor[]");
  library.def(
      "matmul_into(Tensor(a!) out, Tensor a, Tensor? a_scales, str a_cast, Tensor b_t, "
      "Tensor? b_scales, str b_cast, Tensor? bias, ScalarType precision, int? gemm) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("operand_bases", TORCH_BOX(&operand_bases));
  library.impl("cast_operand", TORCH_BOX(&cast_operand));
  library.impl("matmul_into", TORCH_BOX(&matmul_into));
}

}  // namespace ottava::binding
