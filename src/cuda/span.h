// The neighbouring columns of a row that one thread of a fused kernel takes.
#pragma once

#include "cuda/pack.h"

namespace ottava::cuda {

inline constexpr int kSpan = 8;

/// From a matrix with contiguous rows; zeros stand beyond its last column.
template <class T>
OTTAVA_DEVICE Pack<T, kSpan> load_span(const Matrix& matrix, int64_t row, int64_t col) {
  const T* line = static_cast<const T*>(matrix.data) + row * matrix.row_stride;
  return load_some<kSpan>(line + col, matrix.cols - col);
}

}  // namespace ottava::cuda
