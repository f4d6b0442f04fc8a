// The operator that sorts a router's choices by expert.
#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"
#include "ottava/routing.h"
#include "views.h"

namespace ottava::binding {
namespace {

// Returns the row of each choice, the end of each expert's run, and the expert of each row.
std::tuple<Tensor, Tensor, Tensor> route(Tensor choices, int64_t experts, int64_t alignment,
                                         bool single_launch) {
  const TorchContext context(choices);
  checked_data(context, choices, "the choices");
  require(choices.scalar_type() == ScalarType::Long, "the choices must be int64");
  const ExpertRuns runs{experts, alignment, single_launch};
  const int64_t rows = runs.rows_for(choices.numel());
  choices = torch::stable::contiguous(choices);
  const Tensor places = torch::stable::new_empty(choices, choices.sizes());
  const Tensor ends = torch::stable::new_empty(choices, {experts}, ScalarType::Int);
  const Tensor row_experts = torch::stable::new_empty(choices, {rows});
  ottava::route(context, runs, static_cast<const int64_t*>(choices.data_ptr()), choices.numel(),
                {.places = static_cast<int64_t*>(places.data_ptr()),
                 .ends = static_cast<int32_t*>(ends.data_ptr()),
                 .row_experts = static_cast<int64_t*>(row_experts.data_ptr())});
  return {places, ends, row_experts};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "route_choices(Tensor choices, int experts, int alignment, bool single_launch) "
      "-> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("route_choices", TORCH_BOX(&route));
}

}  // namespace ottava::binding
