// RoPE for queries and keys.
#include "ottava/backend/error.h"
#include "ottava/fused/rope.h"
#include "results.h"

namespace ottava::binding {
namespace {

// The last axis of `input` holds a token's heads, and that of `cos` and `sin` one head.
Tensor rope(Tensor input, Tensor cos, Tensor sin, bool backward) {
  const TorchContext context(input);
  require(input.dim() > 0, "the input needs at least one axis");
  const Matrix x = rows_view(context, input, "the input");
  const Result out = new_result(context, with_last_size(input, x.cols), x.dtype);
  fused::rope(context, x, rows_view(context, cos, "the cosines"),
              rows_view(context, sin, "the sines"), out.view, backward);
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("rope(Tensor input, Tensor cos, Tensor sin, bool backward) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("rope", TORCH_BOX(&rope));
}

}  // namespace ottava::binding
