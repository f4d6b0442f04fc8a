// Grouped GEMMs on each kind of GPU agree with the CPU, under every recipe.
#include "ottava/grouped.h"

#include <vector>

#include "harness/testing.h"

namespace ottava::harness {
namespace {

enum class Arrangement : uint8_t { kStackedByRows, kSideBySide, kRaggedDepth };

struct Problem {
  std::vector<int32_t> ends;
  int64_t tokens;
  int64_t in;
  int64_t out;
};

ScratchOperand operand(const Context& context, const std::optional<CastSpec>& wanted, int64_t rows,
                       int64_t cols, unsigned seed) {
  const CastSpec spec = wanted.value_or(CastSpec{});
  const ScratchMatrix values = random_matrix(context, DType::kF32, rows, cols, seed);
  // Blocks of unlike size, so that a scale read from the wrong place shows.
  values.store(rows - 1, 0, 40.0F);
  values.store(0, cols - 1, 150.0F);
  ScratchOperand result(context, rows, cols, spec);
  cast(context, values, spec, result);
  return result;
}

ScratchMatrix multiply(const Context& context, const Recipe& recipe, const Problem& p,
                       Arrangement arrangement) {
  const auto groups = std::ssize(p.ends);
  if (arrangement == Arrangement::kRaggedDepth) {
    const ScratchOperand a = operand(context, recipe.grad_output, p.out, p.tokens, 1);
    const ScratchOperand b = operand(context, recipe.input, p.in, p.tokens, 2);
    ScratchMatrix out = make_matrix(context, DType::kF32, groups * p.out, p.in);
    grouped_matmul(context, {a, b, out, groups, Ragged::kDepth}, p.ends);
    return out;
  }
  const bool by_rows = arrangement == Arrangement::kStackedByRows;
  const ScratchOperand a = operand(context, recipe.input, p.tokens, p.in, 1);
  const ScratchOperand b = operand(context, recipe.weight, by_rows ? groups * p.out : p.out,
                                   by_rows ? p.in : groups * p.in, 2);
  ScratchMatrix out = make_matrix(context, DType::kF32, p.tokens, p.out);
  grouped_matmul(context, {a, b, out, groups, Ragged::kRows}, p.ends);
  return out;
}

void expect_cpu_results(const Problem& problem, Gpu gpu) {
  const TestContext context(DeviceType::kCuda, gpu);
  for (const std::string& name : recipe_names()) {
    const Recipe recipe = resolve(context, parse_recipe(name));
    for (const Arrangement arrangement :
         {Arrangement::kStackedByRows, Arrangement::kSideBySide, Arrangement::kRaggedDepth}) {
      EXPECT_LT(
          relative_error(multiply(context, recipe, problem, arrangement),
                         multiply(TestContext(DeviceType::kCpu), recipe, problem, arrangement)),
          1e-3)
          << name << ", arrangement " << static_cast<int>(arrangement);
    }
  }
}

TEST(CudaGrouped, GroupsThatStartOnBlocks) {
  expect_cpu_results({{128, 128, 256}, 272, 128, 128}, Gpu::kHopper);
}

TEST(CudaGrouped, UnevenAndEmptyGroups) {
  for (const Gpu gpu : {Gpu::kHopper, Gpu::kAmpere}) {
    expect_cpu_results({{0, 1, 34, 140}, 140, 40, 24}, gpu);
  }
}

TEST(GroupedPlan, OneLaunchTakesE4M3UnderRowScales) {
  const auto suits = [](const char* name, bool training) {
    return suits_single_launch(parse_recipe(name), 128, 2048, 768, DType::kBF16, training);
  };
  EXPECT_TRUE(suits("rowwise", true));
  EXPECT_TRUE(suits("tensorwise", false));
  EXPECT_FALSE(suits("tensorwise", true));
  EXPECT_FALSE(suits("blockwise", false));
  EXPECT_FALSE(suits("hif8", false));
  const Recipe rowwise = parse_recipe("rowwise");
  EXPECT_FALSE(suits_single_launch(rowwise, 1024, 64, 64, DType::kBF16, false));
  EXPECT_FALSE(suits_single_launch(rowwise, 8, 64, 40, DType::kBF16, false));
  EXPECT_FALSE(suits_single_launch(rowwise, 8, 64, 64, DType::kF32, false));
}

TEST(GroupedPlan, GroupsAlignWithBlocksOfTokens) {
  EXPECT_EQ(group_alignment(parse_recipe("rowwise")), 16);
  EXPECT_EQ(group_alignment(parse_recipe("blockwise")), 128);
  EXPECT_EQ(group_alignment(folded(parse_recipe("mxfp8"))), 128);
}

}  // namespace
}  // namespace ottava::harness
