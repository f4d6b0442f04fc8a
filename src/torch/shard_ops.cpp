// Operators that cast one rank's shard of a matrix. The shard's leading axes are its rows.
#include "ottava/backend/error.h"
#include "ottava/recipe.h"
#include "ottava/shard.h"
#include "views.h"

namespace ottava::binding {
namespace {

Shard shard_view(const TorchContext& context, Tensor& values, int64_t first_row, int64_t first_col,
                 const OptionalTensor& skip) {
  Shard shard{rows_view(context, values, "the shard"), first_row, first_col};
  if (skip) shard.skip = typed_data<int32_t>(context, *skip, ScalarType::Int, "skip");
  return shard;
}

void propose(const Tensor& scales, Tensor values, int64_t first_row, int64_t first_col,
             const std::string& text, const OptionalTensor& skip) {
  const TorchContext context(values);
  const CastSpec spec = parse_weight_cast(text);
  require(spec.scaling.rule != ScaleRule::kGiven, "a shard's scales follow a rule");
  propose_scales(context, shard_view(context, values, first_row, first_col, skip), spec,
                 matrix_view(context, scales, "the scales"));
}

void encode(const Tensor& codes, const Tensor& scales, Tensor values, int64_t first_row,
            int64_t first_col, const std::string& text, const OptionalTensor& skip) {
  const TorchContext context(values);
  cast_shard(context, shard_view(context, values, first_row, first_col, skip),
             parse_weight_cast(text), matrix_view(context, scales, "the scales"),
             matrix_view(context, codes, "the codes"));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "propose_scales(Tensor(a!) scales, Tensor values, int first_row, int first_col, str cast, "
      "Tensor? skip) -> ()");
  library.def(
      "cast_shard(Tensor(a!) codes, Tensor scales, Tensor values, int first_row, int first_col, "
      "str cast, Tensor? skip) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("propose_scales", TORCH_BOX(&propose));
  library.impl("cast_shard", TORCH_BOX(&encode));
}

}  // namespace ottava::binding
