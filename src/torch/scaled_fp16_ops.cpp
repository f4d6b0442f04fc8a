// Operators for sums over ranks in scaled fp16. A vector counts as one row.
#include "ottava/backend/error.h"
#include "ottava/scaled_fp16.h"
#include "views.h"

namespace ottava::binding {
namespace {

// Bytes, because ranks compare them as integers and gloo knows no 8-bit floats.
Matrix exponents_view(const TorchContext& context, const Tensor& exponents) {
  Matrix view = matrix_view(context, exponents, "the exponents");
  require(view.dtype == DType::kByte, "the exponents must be uint8");
  view.dtype = DType::kE8M0;
  return view;
}

Tensor propose(const Tensor& values) {
  const TorchContext context(values);
  const Matrix matrix = float_view(context, values, "the values");
  Tensor exponents =
      context.empty({matrix.rows, ceil_div(matrix.cols, kScaledFp16Block)}, DType::kByte);
  propose_exponents(context, matrix, exponents_view(context, exponents));
  return exponents;
}

Tensor encode(const Tensor& values, const Tensor& exponents, int64_t terms) {
  const TorchContext context(values);
  const Matrix matrix = float_view(context, values, "the values");
  Tensor scaled = context.empty({matrix.rows, matrix.cols}, DType::kF16);
  encode_scaled_fp16(context, matrix, exponents_view(context, exponents), terms,
                     float_view(context, scaled, "the halves"));
  return scaled;
}

void decode(const Tensor& values, const Tensor& scaled, const Tensor& exponents, int64_t terms,
            double factor) {
  const TorchContext context(values);
  decode_scaled_fp16(context, float_view(context, scaled, "the halves"),
                     exponents_view(context, exponents), terms, static_cast<float>(factor),
                     float_view(context, values, "the values"));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def("propose_exponents(Tensor values) -> Tensor");
  library.def("encode_scaled_fp16(Tensor values, Tensor exponents, int terms) -> Tensor");
  library.def(
      "decode_scaled_fp16(Tensor(a!) values, Tensor halves, Tensor exponents, int terms, "
      "float factor) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("propose_exponents", TORCH_BOX(&propose));
  library.impl("encode_scaled_fp16", TORCH_BOX(&encode));
  library.impl("decode_scaled_fp16", TORCH_BOX(&decode));
}

}  // namespace ottava::binding
