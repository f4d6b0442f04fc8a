#include "results.h"

#include "ottava/backend/error.h"

namespace ottava::binding {

Result new_result(const TorchContext& context, const std::vector<int64_t>& shape, DType dtype) {
  const Tensor tensor = context.empty(shape, dtype);
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
  return {tensor, Matrix::dense(tensor.data_ptr(), dtype, rows, shape.back())};
}

Result new_gradient(const TorchContext& context, const std::vector<int64_t>& shape,
                    std::optional<ScalarType> type) {
  if (!type) return {context.empty({0}, DType::kF32), {}};
  return new_result(context, shape, float_dtype(*type, "a gradient's dtype"));
}

Tensor attach_saved_input(const TorchContext& context, const Recipe& recipe, bool wanted,
                          LinearForward& layer) {
  if (!wanted) return context.empty({0}, DType::kByte);
  require(saves_fp8_input(recipe), "this recipe saves no FP8 input");
  const CastSpec spec = recipe.input.value_or(CastSpec{});
  const Matrix input_t = layer.input.values.t();
  Tensor saved = context.empty({operand_bytes(input_t.rows, input_t.cols, spec)}, DType::kByte);
  layer.saved_input = operand_view(saved.data_ptr(), input_t.rows, input_t.cols, spec);
  return saved;
}

Tensor attach_saved_amax(const TorchContext& context, const Recipe& recipe, LinearForward& layer) {
  Tensor amax = context.empty({saved_amax_count(recipe, layer.weight.is_fp8)}, DType::kF32);
  layer.saved_amax = floats(context, amax);
  return amax;
}

}  // namespace ottava::binding
