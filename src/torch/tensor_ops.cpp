// Operators behind Float8Tensor. Each takes leading axes as rows.
#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"
#include "ottava/cast.h"
#include "ottava/recipe.h"
#include "views.h"

namespace ottava::binding {
namespace {

struct Result {
  Tensor codes;
  Tensor scales;
  Quantized view;
};

Result make_result(const TorchContext& context, int64_t rows, int64_t cols, const CastSpec& spec,
                   bool wanted) {
  if (!wanted) return {context.empty({0}, DType::kByte), context.empty({0}, DType::kF32), {}};
  const Tensor codes = context.empty({rows, cols}, DType::kByte);
  const Tensor scales =
      context.empty({Block::count(spec.block.rows, rows), Block::count(spec.block.cols, cols)},
                    spec.scale_dtype());
  return {codes, scales, quantized_view(context, codes, scales, spec, "the result")};
}

// Only on the host: on a GPU, looking would stall it, and such a scale gives NaN instead.
void require_positive(const Matrix& scales) {
  for (int64_t row = 0; row < scales.rows; ++row) {
    for (int64_t col = 0; col < scales.cols; ++col) {
      const float scale = scales.load(row, col);
      require(is_finite(scale) && scale > 0.0F, "a scale must be positive and finite, not ", scale);
    }
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> quantize_op(Tensor input, const std::string& text,
                                                       bool gradient, bool direct, bool transposed,
                                                       const OptionalTensor& basis,
                                                       const OptionalTensor& basis_t) {
  const TorchContext context(input);
  const CastSpec spec = parse_cast(text, gradient);
  const Matrix matrix = rows_view(context, input, "the input");
  CastOptions options;
  if (basis) options.basis = float_view(context, *basis, "the scale");
  if (basis_t) options.basis_t = float_view(context, *basis_t, "the scale");
  if (spec.scaling.rule == ScaleRule::kGiven && context.device_type() == DeviceType::kCpu) {
    require_positive(options.basis);
  }
  const Result out = make_result(context, matrix.rows, matrix.cols, spec, direct);
  const Result out_t = make_result(context, matrix.cols, matrix.rows, spec, transposed);
  cast(context, matrix, spec, out.view, out_t.view, options);
  return {out.codes, out.scales, out_t.codes, out_t.scales};
}

Tensor dequantize_op(const Tensor& codes, const Tensor& scales, const std::string& text,
                     ScalarType dtype) {
  const TorchContext context(codes);
  const Quantized input = quantized_view(context, codes, scales, parse_cast(text), "the input");
  Tensor out = context.empty({input.codes.rows, input.codes.cols}, float_dtype(dtype, "dtype"));
  dequantize(context, input, float_view(context, out, "the result"));
  return out;
}

Operand either_operand(const TorchContext& context, const Tensor& data,
                       const OptionalTensor& scales, const std::string& text, const char* name) {
  if (scales) return quantized_view(context, data, *scales, parse_cast(text), name);
  return float_view(context, data, name);
}

Tensor matmul_op(const Tensor& a, const OptionalTensor& a_scales, const std::string& a_cast,
                 const Tensor& b, const OptionalTensor& b_scales, const std::string& b_cast,
                 const OptionalTensor& bias, ScalarType dtype) {
  const TorchContext context(a);
  const Operand left = either_operand(context, a, a_scales, a_cast, "the first operand");
  const Operand right = either_operand(context, b, b_scales, b_cast, "the second operand");
  GemmOptions options{.precision = float_dtype(dtype, "dtype")};
  if (bias) options.epilogue.bias = float_view(context, *bias, "the bias");
  Tensor out = context.empty({left.rows(), right.rows()}, options.precision);
  matmul(context, left, right, float_view(context, out, "the result"), options);
  return out;
}

Tensor to_operand_layout(const Tensor& codes, const Tensor& scales, const std::string& text) {
  const TorchContext context(codes);
  const CastSpec spec = parse_cast(text);
  const Quantized from = quantized_view(context, codes, scales, spec, "the input");
  const int64_t rows = from.codes.rows;
  const int64_t cols = from.codes.cols;
  Tensor buffer = context.empty({operand_bytes(rows, cols, spec)}, DType::kByte);
  if (!from.codes) return torch::stable::zero_(buffer);
  copy_quantized(context, from, buffer_view(context, buffer, rows, cols, spec, "the result"));
  return buffer;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "quantize(Tensor input, str cast, bool gradient, bool direct, bool transposed, "
      "Tensor? basis, Tensor? basis_t) -> (Tensor, Tensor, Tensor, Tensor)");
  library.def("dequantize(Tensor codes, Tensor scales, str cast, ScalarType dtype) -> Tensor");
  library.def(
      "matmul(Tensor a, Tensor? a_scales, str a_cast, Tensor b_t, Tensor? b_scales, str b_cast, "
      "Tensor? bias, ScalarType dtype) -> Tensor");
  library.def("to_operand_layout(Tensor codes, Tensor scales, str cast) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("quantize", TORCH_BOX(&quantize_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
  library.impl("matmul", TORCH_BOX(&matmul_op));
  library.impl("to_operand_layout", TORCH_BOX(&to_operand_layout));
}

}  // namespace ottava::binding
