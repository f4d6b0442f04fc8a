// Operators that answer questions about recipes, which cross the boundary as text.
#include "ottava/linear.h"
#include "ottava/recipe.h"
#include "views.h"

namespace ottava::binding {
namespace {

using torch::stable::Device;

std::vector<std::string> names() { return recipe_names(); }

std::vector<std::string> formats() { return format_names(); }

std::string check_recipe(const std::string& recipe) { return to_string(parse_recipe(recipe)); }

std::string check_cast(const std::string& spec) { return to_string(parse_cast(spec)); }

// Whether it is delayed, and whether it saves X in FP8.
std::tuple<bool, bool> recipe_traits(const std::string& text) {
  const Recipe recipe = parse_recipe(text);
  return {recipe.is_delayed(), saves_fp8_input(recipe)};
}

std::string fold_recipe(const std::string& recipe) {
  return to_string(folded(parse_recipe(recipe)));
}

std::string resolve_recipe(const std::string& recipe, Device device) {
  return to_string(resolve(TorchContext(device), parse_recipe(recipe)));
}

int64_t count_native_gemms(const std::string& recipe, Device device) {
  return native_gemms(TorchContext(device), parse_recipe(recipe));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("recipe_names() -> str[]");
  library.def("format_names() -> str[]");
  library.def("check_recipe(str recipe) -> str");
  library.def("check_cast(str cast) -> str");
  library.def("recipe_traits(str recipe) -> (bool, bool)");
  library.def("fold_recipe(str recipe) -> str");
  library.def("resolve_recipe(str recipe, Device device) -> str");
  library.def("native_gemms(str recipe, Device device) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("recipe_names", TORCH_BOX(&names));
  library.impl("format_names", TORCH_BOX(&formats));
  library.impl("check_recipe", TORCH_BOX(&check_recipe));
  library.impl("check_cast", TORCH_BOX(&check_cast));
  library.impl("recipe_traits", TORCH_BOX(&recipe_traits));
  library.impl("fold_recipe", TORCH_BOX(&fold_recipe));
  library.impl("resolve_recipe", TORCH_BOX(&resolve_recipe));
  library.impl("native_gemms", TORCH_BOX(&count_native_gemms));
}

}  // namespace ottava::binding
