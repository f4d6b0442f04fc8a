// Operators that tell Python the core's sizes, so that torch.compile can work out shapes.
#include "ottava/backend/error.h"
#include "ottava/cache.h"
#include "ottava/fused/block.h"
#include "ottava/linear.h"
#include "ottava/optim/gradient.h"
#include "ottava/scaled_fp16.h"
#include "views.h"

namespace ottava::binding {
namespace {

// The members of an OperandLayout, with the size of a scale in place of its dtype.
std::vector<int64_t> layout_of(const std::string& cast) {
  const OperandLayout layout = operand_layout(parse_weight_cast(cast));
  return {layout.padding, layout.block.rows, layout.block.cols, layout.scale_row_multiple,
          size_of(layout.scale_dtype)};
}

// Whether it is delayed, whether its scales are powers of two, and whether a kernel that produces
// the tensor should measure its amaxes.
std::tuple<bool, bool, bool> cast_traits(const std::string& cast) {
  const CastSpec spec = parse_weight_cast(cast);
  return {spec.scaling.rule == ScaleRule::kDelayed, spec.scaling.gives_powers_of_two(),
          fused::wants_amax(spec)};
}

// Without a weight's dither, which only says how the codes were chosen.
std::optional<std::string> recipe_cast(const std::string& recipe, int64_t role) {
  require(role >= 0 && role < kRoleCount, "role must be 0, 1 or 2, not ", role);
  std::optional<CastSpec> spec = parse_recipe(recipe).cast_of(static_cast<Role>(role));
  if (!spec) return std::nullopt;
  spec->dither = {};
  return to_string(*spec);
}

int64_t count_saved_amaxes(const std::string& recipe, bool weight_is_cast) {
  return saved_amax_count(parse_recipe(recipe), weight_is_cast);
}

// The rows and columns of one weight's scale state, and the column of this step's amaxes.
std::tuple<int64_t, int64_t, int64_t> history_layout(const std::string& recipe) {
  return {kRoleCount, History::kEntries + parse_recipe(recipe).history.length, History::kObserved};
}

// The bytes of a cached operand's version, the floats of a step's status, and how many values of a
// scaled fp16 sum share an exponent.
std::tuple<int64_t, int64_t, int64_t> fixed_sizes() {
  return {sizeof(CacheVersion), sizeof(optim::StepStatus) / sizeof(float), kScaledFp16Block};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("operand_layout(str cast) -> int[]");
  library.def("cast_traits(str cast) -> (bool, bool, bool)");
  library.def("recipe_cast(str recipe, int role) -> str?");
  library.def("saved_amax_count(str recipe, bool weight_is_cast) -> int");
  library.def("history_layout(str recipe) -> (int, int, int)");
  library.def("fixed_sizes() -> (int, int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("operand_layout", TORCH_BOX(&layout_of));
  library.impl("cast_traits", TORCH_BOX(&cast_traits));
  library.impl("recipe_cast", TORCH_BOX(&recipe_cast));
  library.impl("saved_amax_count", TORCH_BOX(&count_saved_amaxes));
  library.impl("history_layout", TORCH_BOX(&history_layout));
  library.impl("fixed_sizes", TORCH_BOX(&fixed_sizes));
}

}  // namespace ottava::binding
