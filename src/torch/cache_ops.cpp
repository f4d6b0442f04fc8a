// The operators that keep a weight's cast: its cached forms, and the choice of its dither.
#include <torch/csrc/stable/ops.h>

#include "ottava/cache.h"
#include "ottava/error.h"
#include "ottava/recipe.h"
#include "views.h"

namespace ottava::binding {
namespace {

// A record of 64-bit integers, held as bytes.
template <class T>
T* record(const TorchContext& context, const Tensor& tensor, const char* name) {
  void* data = flat_data(context, tensor, DType::kByte, sizeof(T), name);
  require(reinterpret_cast<uintptr_t>(data) % alignof(T) == 0, name, " must be 8-byte aligned");
  return static_cast<T*>(data);
}

// The schema marks no write: `form` is a function of `values`, and the compiler would otherwise
// copy it and count the weight as changed. Readers take the result too, which orders them after.
Tensor refresh_op(Tensor values, const Tensor& clock, const Tensor& ledger, const Tensor& form,
                  const std::string& text, bool transposed) {
  const TorchContext context(values);
  const CastSpec spec =
      transposed ? parse_weight_cast(text).of_transpose() : parse_weight_cast(text);
  const Matrix matrix = rows_view(context, values, "the weight");
  const Matrix input = transposed ? matrix.t() : matrix;
  const Quantized out = buffer_view(context, form, input.rows, input.cols, spec, "the form");
  Tensor current = torch::stable::new_empty(clock, {1}, ScalarType::Int);
  refresh(
      context, input, spec, out,
      {typed_data<int64_t>(context, clock, ScalarType::Long, "the clock"),
       record<Ledger>(context, ledger, "the ledger"), static_cast<int32_t*>(current.data_ptr())});
  return current;
}

bool is_coarse_op(Tensor sample) {
  require(sample.is_cpu(), "the sample must be on the host");
  return is_coarse(rows_view(TorchContext(sample), sample, "the sample"));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "refresh_cache(Tensor values, Tensor clock, Tensor version, Tensor operand, str cast, "
      "bool transposed) -> Tensor");
  library.def("is_coarse(Tensor sample) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("refresh_cache", TORCH_BOX(&refresh_op));
  library.impl("is_coarse", TORCH_BOX(&is_coarse_op));
}

}  // namespace ottava::binding
