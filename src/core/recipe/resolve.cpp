// Fitting a recipe to a device.
#include "ottava/backend/capabilities.h"
#include "ottava/recipe.h"

namespace ottava {
namespace {

int count_native(GemmModes modes, const Recipe& recipe) {
  const auto native = [&](const std::optional<CastSpec>& a, const std::optional<CastSpec>& b) {
    return a && b && has_native_gemm(modes, a->format, a->block, b->format, b->block) ? 1 : 0;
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

// The recipe with its MX blocks folded, if more of its GEMMs then have one of these modes.
Recipe folded_for(GemmModes modes, const Recipe& recipe) {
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
    if (count_native(modes, square) == count_native(modes, result)) result = square;
  }
  return count_native(modes, result) > count_native(modes, recipe) ? result : recipe;
}

}  // namespace

Recipe folded(const Recipe& recipe) { return folded_for(kHopperGemmModes, recipe); }

Recipe resolve(const Context& context, const Recipe& recipe) {
  return folded_for(capabilities(context).gemm_modes, recipe);
}

int native_gemms(const Context& context, const Recipe& recipe) {
  return count_native(capabilities(context).gemm_modes, recipe);
}

}  // namespace ottava
