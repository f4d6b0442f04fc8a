// Fitting a recipe to a device.
#include "ottava/matmul.h"
#include "ottava/recipe.h"

namespace ottava {
namespace {

constexpr Capabilities kHopper{.fp8_product = true, .fp8_block_scales = true};

int count_native(const Capabilities& device, const Recipe& recipe) {
  const auto native = [&](const std::optional<CastSpec>& a, const std::optional<CastSpec>& b) {
    return a && b && has_native_product(device, a->format, a->block, b->format, b->block) ? 1 : 0;
  };
  return native(recipe.input, recipe.weight) + native(recipe.grad_output, recipe.weight) +
         (recipe.high_precision_weight_grad ? 0 : native(recipe.grad_output, recipe.input));
}

// pow2-floor clips each 32-block on its own, which a wider block would not reproduce.
void fold(std::optional<CastSpec>& spec) {
  if (!spec || spec->scaling.rule != ScaleRule::kPow2) return;
  if (spec->block == Block{1, 32}) spec->block = {1, 128};
  if (spec->block == Block{32, 32}) spec->block = {128, 128};
}

}  // namespace

Recipe folded(const Recipe& recipe) {
  if (recipe.exact) return recipe;
  Recipe result = recipe;
  fold(result.input);
  fold(result.weight);
  fold(result.grad_output);
  // Tensor cores are a quarter faster with square blocks on one side.
  if (result.weight && recipe.weight && result.weight->block != recipe.weight->block) {
    Recipe square = result;
    square.weight =
        CastSpec{result.weight->format, {128, 128}, result.weight->scaling, result.weight->dither};
    if (count_native(kHopper, square) == count_native(kHopper, result)) result = square;
  }
  return count_native(kHopper, result) > count_native(kHopper, recipe) ? result : recipe;
}

Recipe resolve(const Context& context, const Recipe& recipe) {
  return capabilities(context).fp8_block_scales ? folded(recipe) : recipe;
}

int native_gemms(const Context& context, const Recipe& recipe) {
  return count_native(capabilities(context), recipe);
}

}  // namespace ottava
