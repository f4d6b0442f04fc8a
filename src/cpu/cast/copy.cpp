// Copies between strides and dtypes.
#include <algorithm>
#include <array>

#include "cpu/common/tile.h"
#include "cpu/common/transpose.h"
#include "ottava/backend/jobs.h"

namespace ottava::cpu {
namespace {

template <class Function>
void with_element_type(DType dtype, const Function& function) {
  if (dtype == DType::kE8M0) return function(E8M0{});
  with_float_type(dtype, function);
}

// Separates the unit stride, so that the compiler vectorises it.
template <class T, class Body>
void for_each_element(T* start, int64_t stride, int64_t count, const Body& body) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) body(start[i], i);
  } else {
    for (int64_t i = 0; i < count; ++i) body(start[i * stride], i);
  }
}

void copy_bytes(const Matrix from, const Matrix to, const Tile tile) {
  if (from.row_stride == 1 && from.col_stride != 1 && to.col_stride == 1) {
    return transpose_bytes(from.at<uint8_t>(tile.row, tile.col), from.col_stride,
                           to.at<uint8_t>(tile.row, tile.col), to.row_stride, tile.cols, tile.rows);
  }
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const auto* source = from.at<uint8_t>(row, tile.col);
    auto* destination = to.at<uint8_t>(row, tile.col);
    if (from.col_stride == 1 && to.col_stride == 1) {
      std::copy_n(source, tile.cols, destination);
      continue;
    }
    for (int64_t col = 0; col < tile.cols; ++col) {
      destination[col * to.col_stride] = source[col * from.col_stride];
    }
  }
}

void copy_values(const Matrix from, const Matrix to, const Tile tile, bool accumulate) {
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    alignas(64) std::array<float, kMaxTileCols> line;
    with_element_type(from.dtype, [&]<class T>(T) {
      for_each_element(from.at<T>(row, tile.col), from.col_stride, tile.cols,
                       [&](T value, int64_t col) { line[col] = to_float(value); });
    });
    with_element_type(to.dtype, [&]<class T>(T) {
      T* destination = to.at<T>(row, tile.col);
      if (accumulate) {
        for (int64_t col = 0; col < tile.cols; ++col) {
          line[col] += to_float(destination[col * to.col_stride]);
        }
      }
      for_each_element(destination, to.col_stride, tile.cols,
                       [&](T& value, int64_t col) { value = from_float<T>(line[col]); });
    });
  }
}

void fill_zeros(const Matrix& to, int64_t rows, int64_t cols) {
  const int64_t size = size_of(to.dtype);
  for (int64_t row = cols < to.cols ? 0 : rows; row < to.rows; ++row) {
    auto* line = static_cast<std::byte*>(to.slice_rows(row, 1).data);
    const int64_t first = row < rows ? cols : 0;
    if (to.col_stride == 1) {
      std::fill(line + first * size, line + to.cols * size, std::byte{0});
      continue;
    }
    for (int64_t col = first; col < to.cols; ++col) {
      std::fill_n(line + col * to.col_stride * size, size, std::byte{0});
    }
  }
}

void copy(const Context& context, const CopyJob& job) {
  const bool flip = job.to.cols == 1 || (job.to.row_stride == 1 && job.to.col_stride != 1);
  const Matrix from = flip ? job.from.t() : job.from;
  const Matrix to = flip ? job.to.t() : job.to;
  if (!from) return fill_zeros(to, 0, 0);
  fill_zeros(to, from.rows, from.cols);

  const Block shape = from.col_stride > 1 ? Block{128, 128} : Block{8, kMaxTileCols};
  for_each_tile(context, from.rows, from.cols, shape, [&](Tile tile) {
    if (to.dtype == DType::kByte) return copy_bytes(from, to, tile);
    copy_values(from, to, tile, job.accumulate);
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &copy);

}  // namespace
}  // namespace ottava::cpu
