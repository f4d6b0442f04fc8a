// The operators that keep a weight's cast: its cached operands, and the choice of its dither.
#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"
#include "ottava/cache.h"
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

// Returns whether the operand was up to date, as an int32 on the device.
Tensor refresh_op(Tensor values, const Tensor& clock, const Tensor& version, const Tensor& cached,
                  const std::string& text, bool transposed) {
  const TorchContext context(values);
  const CastSpec spec =
      transposed ? parse_weight_cast(text).of_transpose() : parse_weight_cast(text);
  const Matrix matrix = rows_view(context, values, "the weight");
  const Matrix input = transposed ? matrix.t() : matrix;
  const Quantized out =
      buffer_view(context, cached, input.rows, input.cols, spec, "the cached operand");
  Tensor current = torch::stable::new_empty(clock, {1}, ScalarType::Int);
  refresh(context, input, spec, out,
          {typed_data<int64_t>(context, clock, ScalarType::Long, "the clock"),
           record<CacheVersion>(context, version, "the cache version"),
           static_cast<int32_t*>(current.data_ptr())});
  return current;
}

bool is_coarse_op(Tensor sample) {
  require(sample.is_cpu(), "the sample must be on the host");
  return is_coarse(rows_view(TorchContext(sample), sample, "the sample"));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  // This operator writes to `version` and `operand`, yet the schema calls both read-only, on
  // purpose. Were the writes declared, torch.compile would copy both buffers to keep its graph
  // functional, and would count the weight that holds them as changed by every forward pass. Hiding
  // them is sound because the operand is a pure function of `values`, so a repeated call writes the
  // same bytes, and `version` only records that. The one thing that the compiler must know is the
  // order: each reader of the operand also takes this operator's result, and so runs after it.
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
