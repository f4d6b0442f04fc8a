// The operand layout.
#include "ottava/quantized.h"

namespace ottava {
namespace {

Matrix scale_layout(int64_t rows, int64_t cols, const CastSpec& spec) {
  const int64_t row_blocks = Block::count(spec.block.rows, round_up(rows, kPadding));
  const int64_t col_blocks = Block::count(spec.block.cols, round_up(cols, kPadding));
  Matrix scales = Matrix::dense(nullptr, spec.scale_dtype(), row_blocks, col_blocks);
  if (spec.block.rows == 1) return Matrix::dense(nullptr, scales.dtype, col_blocks, row_blocks).t();
  if (spec.block == Block{128, 128}) scales.row_stride = round_up(col_blocks, 4);
  return scales;
}

int64_t code_bytes(int64_t rows, int64_t cols) {
  return round_up(rows, kPadding) * round_up(cols, kPadding);
}

}  // namespace

int64_t operand_bytes(int64_t rows, int64_t cols, const CastSpec& spec) {
  const Matrix scales = scale_layout(rows, cols, spec);
  const int64_t per_row = spec.block.rows == 1 ? scales.cols : scales.row_stride;
  return code_bytes(rows, cols) + scales.rows * per_row * size_of(scales.dtype);
}

Quantized operand_view(void* buffer, int64_t rows, int64_t cols, const CastSpec& spec) {
  Quantized view{.codes = {buffer, DType::kByte, rows, cols, round_up(cols, kPadding), 1},
                 .scales = scale_layout(rows, cols, spec),
                 .format = spec.format,
                 .block = spec.block,
                 .power_of_two_scales = spec.scaling.gives_powers_of_two(),
                 .padded = true};
  view.scales.data = static_cast<std::byte*>(buffer) + code_bytes(rows, cols);
  return view;
}

}  // namespace ottava
