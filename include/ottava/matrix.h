// A view of a dense matrix in the memory of some device.
#pragma once

#include "ottava/dtype.h"

namespace ottava {

/// Owns nothing. Strides count elements. A default Matrix stands for an absent argument.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  OTTAVA_INLINE static Matrix dense(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {data, dtype, rows, cols, cols, 1};
  }

  /// False for an absent matrix and for one without elements.
  OTTAVA_INLINE explicit operator bool() const { return data != nullptr && rows > 0 && cols > 0; }

  [[nodiscard]] OTTAVA_INLINE Matrix t() const {
    return {data, dtype, cols, rows, col_stride, row_stride};
  }

  [[nodiscard]] OTTAVA_INLINE Matrix slice_rows(int64_t first, int64_t count) const {
    void* start = static_cast<std::byte*>(data) + first * row_stride * size_of(dtype);
    return {start, dtype, count, cols, row_stride, col_stride};
  }

  [[nodiscard]] OTTAVA_INLINE bool has_contiguous_rows() const {
    return col_stride == 1 || cols <= 1;
  }

  template <class T>
  [[nodiscard]] OTTAVA_INLINE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  /// One element of any floating dtype. Not for inner loops.
  [[nodiscard]] OTTAVA_INLINE float load(int64_t row, int64_t col) const {
    if (dtype == DType::kF32) return *at<float>(row, col);
    if (dtype == DType::kE8M0) return to_float(*at<E8M0>(row, col));
    if (dtype == DType::kBF16) return to_float(*at<BF16>(row, col));
    return to_float(*at<F16>(row, col));
  }

  OTTAVA_INLINE void store(int64_t row, int64_t col, float value) const {
    if (dtype == DType::kF32) {
      *at<float>(row, col) = value;
    } else if (dtype == DType::kE8M0) {
      *at<E8M0>(row, col) = from_float<E8M0>(value);
    } else if (dtype == DType::kBF16) {
      *at<BF16>(row, col) = from_float<BF16>(value);
    } else {
      *at<F16>(row, col) = from_float<F16>(value);
    }
  }
};

}  // namespace ottava
