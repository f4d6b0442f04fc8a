// Where an operand's codes and scales lie in its buffer; see OperandLayout.
#include "ottava/quantized.h"

namespace ottava {
namespace {

Matrix scale_layout(int64_t rows, int64_t cols, const OperandLayout& layout) {
  const int64_t down = Block::count(layout.block.rows, round_up(rows, layout.padding));
  const int64_t across = Block::count(layout.block.cols, round_up(cols, layout.padding));
  if (layout.block.rows == 1) return Matrix::dense(nullptr, layout.scale_dtype, across, down).t();
  Matrix scales = Matrix::dense(nullptr, layout.scale_dtype, down, across);
  scales.row_stride = round_up(across, layout.scale_row_multiple);
  return scales;
}

int64_t code_bytes(int64_t rows, int64_t cols) {
  return round_up(rows, kPadding) * round_up(cols, kPadding);
}

}  // namespace

OperandLayout operand_layout(const CastSpec& spec) {
  return {.block = spec.block,
          .scale_row_multiple = spec.block == Block{128, 128} ? 4 : 1,
          .scale_dtype = spec.scale_dtype()};
}

int64_t operand_bytes(int64_t rows, int64_t cols, const CastSpec& spec) {
  const OperandLayout layout = operand_layout(spec);
  const Matrix scales = scale_layout(rows, cols, layout);
  const int64_t per_row = round_up(scales.cols, layout.scale_row_multiple);
  return code_bytes(rows, cols) + scales.rows * per_row * size_of(scales.dtype);
}

Quantized operand_view(void* buffer, int64_t rows, int64_t cols, const CastSpec& spec) {
  Quantized view{.codes = {buffer, DType::kByte, rows, cols, round_up(cols, kPadding), 1},
                 .scales = scale_layout(rows, cols, operand_layout(spec)),
                 .format = spec.format,
                 .block = spec.block,
                 .power_of_two_scales = spec.scaling.gives_powers_of_two(),
                 .padded = true};
  view.scales.data = static_cast<std::byte*>(buffer) + code_bytes(rows, cols);
  return view;
}

}  // namespace ottava
