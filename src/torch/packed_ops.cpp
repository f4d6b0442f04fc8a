// The operators behind packed weights. Leading axes are rows.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <sstream>

#include "optim_views.h"
#include "ottava/backend/error.h"
#include "ottava/packing.h"
#include "ottava/recipe.h"

namespace ottava::binding {
namespace {

// `codes` is an operand buffer. An empty `remainder` stands for zeros.
Packed packed_view(const TorchContext& context, const Tensor& codes, const Tensor& remainder,
                   int64_t rows, int64_t cols, const CastSpec& spec) {
  Packed view{buffer_view(context, codes, rows, cols, spec, "the codes"), nullptr, spec.dither};
  if (remainder.numel() == 0) return view;
  view.remainder = static_cast<uint8_t*>(
      flat_data(context, remainder, DType::kByte, view.count(), "the remainder"));
  return view;
}

const uint32_t* key_view(const TorchContext& context, const OptionalTensor& key) {
  return key ? typed_data<uint32_t>(context, *key, ScalarType::Int, "the key") : nullptr;
}

// Returns the codes, as an operand buffer, and the remainder.
std::tuple<Tensor, Tensor> pack_op(Tensor values, const std::string& text,
                                   const OptionalTensor& key) {
  const TorchContext context(values);
  const CastSpec spec = parse_weight_cast(text);
  rows_view(context, values, "the weight");  // refuses what could not be copied
  values = torch::stable::contiguous(values);
  const Matrix matrix = rows_view(context, values, "the weight");
  Tensor codes = context.empty({operand_bytes(matrix.rows, matrix.cols, spec)}, DType::kByte);
  torch::stable::zero_(codes);
  const Tensor remainder = context.empty({values.numel()}, DType::kByte);
  pack(context, {matrix.data, matrix.dtype},
       packed_view(context, codes, remainder, matrix.rows, matrix.cols, spec),
       key_view(context, key));
  return {codes, remainder};
}

// Returns `count` elements of the flattened weight, from `first` on.
Tensor unpack_op(const Tensor& codes, const Tensor& remainder, int64_t rows, int64_t cols,
                 const std::string& text, int64_t first, int64_t count, ScalarType type,
                 const OptionalTensor& key) {
  const TorchContext context(codes);
  const Packed input = packed_view(context, codes, remainder, rows, cols, parse_weight_cast(text));
  const DType dtype = float_dtype(type, "dtype");
  Tensor values = context.empty({std::clamp<int64_t>(count, 0, input.count())}, dtype);
  unpack(context, input, {values.data_ptr(), dtype}, {first, count, key_view(context, key)});
  return values;
}

// Returns the transpose as an operand buffer.
Tensor transpose_op(const Tensor& codes, const Tensor& remainder, int64_t rows, int64_t cols,
                    const std::string& text) {
  const TorchContext context(codes);
  const CastSpec spec = parse_weight_cast(text);
  const Packed input = packed_view(context, codes, remainder, rows, cols, spec);
  // NOLINTBEGIN(readability-suspicious-call-argument)
  Tensor buffer = context.empty({operand_bytes(cols, rows, spec)}, DType::kByte);
  transpose(context, input, spec, operand_view(buffer.data_ptr(), cols, rows, spec));
  // NOLINTEND(readability-suspicious-call-argument)
  return buffer;
}

// adamw_update for packed weights. `sides` has the rows and columns of each, and `casts` its cast.
void update_op(const Tensors& codes, const Tensors& remainders, const std::vector<int64_t>& sides,
               const std::string& casts, Tensors gradients, const Tensors& scales,
               const Tensors& moments, const Tensors& steps, const std::vector<int64_t>& offsets,
               const Tensor& status, const OptionalTensor& device_lr,
               const std::vector<double>& numbers, const std::string& states, bool amsgrad,
               bool maximize) {
  const TorchContext context(status);
  const auto settings = settings_of(context, status, device_lr, numbers, states, amsgrad, maximize);
  const auto parameter_states = state_views(context, gradient_views(context, gradients, scales),
                                            moments, steps, offsets, settings);
  require(codes.size() == parameter_states.size() && remainders.size() == parameter_states.size() &&
              sides.size() == 2 * parameter_states.size(),
          "each gradient needs its weight's codes, remainder, rows and columns");
  std::istringstream words(casts);
  std::vector<optim::Update<Packed>> updates;
  updates.reserve(parameter_states.size());
  std::string parsed;  // neighbours nearly always have the same cast
  CastSpec spec;
  for (size_t i = 0; i < parameter_states.size(); ++i) {
    std::string text;
    words >> text;
    if (i == 0 || text != parsed) spec = parse_weight_cast(text);
    parsed = std::move(text);
    updates.push_back(
        {packed_view(context, codes[i], remainders[i], sides[2 * i], sides[2 * i + 1], spec),
         parameter_states[i]});
  }
  update(context, updates, settings);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("pack_weight(Tensor values, str cast, Tensor? key) -> (Tensor, Tensor)");
  library.def(
      "unpack_weight(Tensor codes, Tensor remainder, int rows, int cols, str cast, "
      "int first, int count, ScalarType dtype, Tensor? key) -> Tensor");
  library.def(
      "transpose_weight(Tensor codes, Tensor remainder, int rows, int cols, str cast) -> Tensor");
  library.def(
      "adamw_update_packed(Tensor(a!)[] codes, Tensor(b!)[] remainders, int[] sides, str casts, "
      "Tensor[] gradients, Tensor[] scales, Tensor(c!)[] moments, Tensor(d!)[] steps, "
      "int[] offsets, Tensor status, Tensor? device_lr, float[] numbers, str states, "
      "bool amsgrad, bool maximize) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("pack_weight", TORCH_BOX(&pack_op));
  library.impl("unpack_weight", TORCH_BOX(&unpack_op));
  library.impl("transpose_weight", TORCH_BOX(&transpose_op));
  library.impl("adamw_update_packed", TORCH_BOX(&update_op));
}

}  // namespace ottava::binding
