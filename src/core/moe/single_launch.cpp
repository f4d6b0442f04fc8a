// When one kernel can multiply all groups of a grouped GEMM, and the operands that it takes.
#include <algorithm>
#include <numeric>

#include "core/moe/shapes.h"
#include "ottava/backend/capabilities.h"
#include "ottava/backend/jobs.h"

namespace ottava {

namespace {

constexpr int64_t kMostGroupsInALaunch = 1023;

bool has_row_scales(Format format, Block block) {
  return format == Format::kE4M3 && (block.is_whole() || block == Block{1, Block::kWhole});
}

bool has_row_scales(const std::optional<CastSpec>& spec) {
  return spec && has_row_scales(spec->format, spec->block);
}

LaunchOperand launch_operand(const Context& context, const Operand& operand, int64_t scale_copies) {
  Quantized matrix = operand.fp8;
  require(operand.is_fp8 && has_row_scales(matrix.format, matrix.block) && matrix.codes,
          "a single launch takes E4M3 operands with at most one scale a row, and no empty ones");
  LaunchOperand result;
  const Matrix& codes = matrix.codes;
  if (codes.col_stride != 1 || codes.row_stride < codes.cols || codes.row_stride % kPadding != 0 ||
      reinterpret_cast<uintptr_t>(codes.data) % kPadding != 0) {
    const ScratchOperand copy(context, codes.rows, codes.cols, {matrix.format, matrix.block});
    copy_quantized(context, matrix, copy);
    matrix = copy;
    result.copied = copy.buffer;
  }
  result.codes = codes;
  result.scales = {context, DType::kF32, scale_copies, codes.rows};
  const Matrix& scales = matrix.scales;
  const int64_t step = matrix.block.is_whole() ? 0 : scales.row_stride;
  context.run(
      CopyJob{{scales.data, scales.dtype, scale_copies, codes.rows, 0, step}, result.scales});
  return result;
}

}  // namespace

int64_t group_alignment(const Recipe& recipe) {
  constexpr int64_t kNativeBlock = 128;
  return recipe.input && recipe.input->block.cols == kNativeBlock ? kNativeBlock : kPadding;
}

bool suits_single_launch(const Recipe& recipe, int64_t groups, int64_t in_features,
                         int64_t out_features, DType precision, bool training) {
  const bool forward = has_row_scales(recipe.input) && has_row_scales(recipe.weight);
  const bool backward = has_row_scales(recipe.grad_output) && !recipe.high_precision_weight_grad;
  return forward && (backward || !training) && precision == DType::kBF16 &&
         groups <= kMostGroupsInALaunch && smaller(in_features, out_features) > 0 &&
         std::gcd(in_features, out_features) % kPadding == 0;
}

GroupPlan plan_groups(const Context& context, const Recipe& recipe, int64_t groups,
                      int64_t in_features, int64_t out_features, DType precision, bool training) {
  if (std::ranges::any_of(capabilities(context).gemm_modes, &GemmMode::grouped) &&
      suits_single_launch(recipe, groups, in_features, out_features, precision, training)) {
    return {true, training ? kPadding : 1};
  }
  return {false, training && native_gemms(context, recipe) > 0 ? group_alignment(recipe) : 1};
}

SingleLaunch prepare_single_launch(const Context& context, const GroupedGemm& gemm) {
  require_shapes(gemm);
  const int64_t groups = gemm.groups;
  const int64_t depth = gemm.a.cols();
  const int64_t cols = gemm.out.cols;
  require(groups <= kMostGroupsInALaunch && depth % kPadding == 0 && cols % kPadding == 0,
          "a single launch takes at most 1023 groups, and sizes that are multiples of 16");
  if (gemm.ragged == Ragged::kDepth) {
    return {launch_operand(context, gemm.a, groups), launch_operand(context, gemm.b, groups)};
  }
  const bool by_rows = is_stacked_by_rows(gemm);
  LaunchOperand b = launch_operand(context, gemm.b, by_rows ? 1 : groups);
  b.group_stride = by_rows ? cols * b.codes.row_stride : depth;
  b.codes.rows = cols;
  b.codes.cols = depth;
  static_cast<Matrix&>(b.scales) = Matrix::dense(b.scales.data, DType::kF32, groups, cols);
  return {launch_operand(context, gemm.a, 1), b};
}

}  // namespace ottava
