// A view of some rows of a quantised matrix.
#pragma once

#include "ottava/quantized.h"

namespace ottava {

/// `first` must be a block's first row. The padding stays as it is.
inline Quantized slice_blocks(Quantized matrix, int64_t first, int64_t count) {
  const int64_t height = matrix.block.rows;
  matrix.codes = matrix.codes.slice_rows(first, count);
  matrix.scales =
      matrix.scales.slice_rows(Block::index(height, first), Block::count(height, count));
  return matrix;
}

}  // namespace ottava
