// The neighbouring columns of a row that one thread of a fused kernel takes.
#pragma once

#include "cuda/common/vec.h"

namespace ottava::cuda {

inline constexpr int kSpan = 8;

/// Loads a span from a matrix with contiguous rows; zeros stand beyond its last column.
template <class T>
OTTAVA_DEVICE Vec<T, kSpan> load_span(const Matrix& matrix, int64_t row, int64_t col) {
  const T* line = static_cast<const T*>(matrix.data) + row * matrix.row_stride;
  return load_some<kSpan>(line + col, matrix.cols - col);
}

}  // namespace ottava::cuda
