// A layer's casts and products one by one, for passes that communicate between them.
#include "ottava/cast.h"
#include "ottava/error.h"
#include "ottava/linear.h"
#include "ottava/shard.h"
#include "views.h"

namespace ottava::binding {
namespace {

// How a recipe casts one of its operands, and that operand's delayed-scaling state.
struct RoleCast {
  RoleCast(const TorchContext& context, const std::string& text, int64_t role,
           const OptionalTensor& state) {
    const Recipe recipe = parse_recipe(text);
    require(role >= 0 && role < kRoleCount, "role must be 0, 1 or 2, not ", role);
    const std::optional<CastSpec>& found = recipe.cast_of(static_cast<Role>(role));
    require(found.has_value(), "the recipe keeps this operand in high precision");
    spec = found.value_or(spec);
    const Matrix rows = state ? float_view(context, *state, "the scale state") : Matrix{};
    history = history_state(recipe, rows, static_cast<Role>(role));
  }

  [[nodiscard]] Tensor per_block(const TorchContext& context, const Matrix& matrix,
                                 DType dtype) const {
    return context.empty(
        {Block::count(spec.block.rows, matrix.rows), Block::count(spec.block.cols, matrix.cols)},
        dtype);
  }

  CastSpec spec;
  const float* history = nullptr;
};

// The second result is empty under one scale.
std::tuple<Tensor, Tensor> operand_bases(Tensor input, const std::string& recipe, int64_t role,
                                         const OptionalTensor& state) {
  const TorchContext context(input);
  const RoleCast operand(context, recipe, role, state);
  const Matrix matrix = rows_view(context, input, "the input");
  Tensor basis = operand.per_block(context, matrix, DType::kF32);
  Tensor basis_t = operand.spec.block.is_whole()
                       ? context.empty({0}, DType::kF32)
                       : operand.per_block(context, matrix.t(), DType::kF32);
  measure_bases(context, matrix, operand.spec, operand.history,
                float_view(context, basis, "the basis"), float_view(context, basis_t, "the basis"));
  return {basis, basis_t};
}

// Returns the codes and scales of each layout, the amax that a delayed scale records, and the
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
  const auto layout = [&](bool wanted, const Matrix& shape) {
    const Tensor codes = context.empty({wanted ? shape.rows : 0, shape.cols}, DType::kByte);
    const Tensor scales = wanted ? operand.per_block(context, shape, spec.scale_dtype()) : codes;
    results.insert(results.end(), {codes, scales});
    return wanted ? quantized_view(context, codes, scales, spec, "the result") : Quantized{};
  };
  const auto floats = [&](int64_t count) {
    return float_view(context, results.emplace_back(context.empty({count}, DType::kF32)), "a sum");
  };
  const Quantized out = layout(direct, matrix);
  const Quantized out_t = layout(transposed, matrix.t());
  CastOptions options{.history = operand.history, .role = static_cast<Role>(role)};
  options.amax = static_cast<float*>(floats(spec.scaling.rule == ScaleRule::kDelayed ? 1 : 0).data);
  options.column_sums = floats(sum_rows ? matrix.cols : 0);
  if (basis) options.basis = float_view(context, *basis, "the basis");
  if (basis_t) options.basis_t = float_view(context, *basis_t, "the basis");
  cast(context, matrix, spec, out, out_t, options);
  return results;
}

// `product` says which of a layer's this is, if any.
void matmul_into(const Tensor& out, const Tensor& a, const OptionalTensor& a_scales,
                 const std::string& a_cast, const Tensor& b_t, const OptionalTensor& b_scales,
                 const std::string& b_cast, const OptionalTensor& bias, ScalarType precision,
                 std::optional<int64_t> product) {
  const TorchContext context(out);
  require(out.dim() == 2 && a.dim() == 2, "the result and the first operand must be matrices");
  require(out.is_contiguous(), "the result must be contiguous");
  const auto operand = [&](const Tensor& data, const OptionalTensor& scales,
                           const std::string& text, int64_t rows, const char* name) {
    const auto spec = text.empty() ? std::nullopt : std::optional(parse_cast(text));
    return operand_of(context, data, scales, rows, a.size(1), spec, name);
  };
  ProductOptions options{.precision = float_dtype(precision, "precision")};
  if (product) {
    require(*product >= 0 && *product < 3, "product must be 0, 1 or 2, not ", *product);
    options.product = static_cast<Product>(*product);
    options.fast = options.product == Product::kOutput;
  }
  if (bias) options.bias = float_view(context, *bias, "the bias");
  matmul(context, operand(a, a_scales, a_cast, out.size(0), "the first operand"),
         operand(b_t, b_scales, b_cast, out.size(1), "the second operand"),
         float_view(context, out, "the result"), options);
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
      "Tensor? b_scales, str b_cast, Tensor? bias, ScalarType precision, int? product) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("operand_bases", TORCH_BOX(&operand_bases));
  library.impl("cast_operand", TORCH_BOX(&cast_operand));
  library.impl("matmul_into", TORCH_BOX(&matmul_into));
}

}  // namespace ottava::binding
