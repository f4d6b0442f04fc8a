// Raising the amaxes of the blocks that one tile meets.
#pragma once

#include <array>

#include "cpu/common/magnitude.h"
#include "cpu/common/tile.h"
#include "ottava/backend/jobs.h"

namespace ottava::cpu {

template <class T>
void measure(const Matrix& input, const Tile& tile, const AmaxTarget& target) {
  // Atomic operations would be most of the work on a few rows, whose blocks no other tile meets.
  const bool alone = (target.block.rows == 1 || tile.rows == input.rows) &&
                     (target.block.cols == 1 || tile.cols == input.cols);
  const auto raise = [&](float& amax, uint32_t magnitude) {
    if (!alone) return raise_amax(amax, magnitude);
    amax = float_of(larger(bits_of(amax), magnitude));
  };
  for_each_run(target.block.rows, tile.row, tile.rows, [&](int64_t i, int64_t row, int64_t rows) {
    const T* band = input.at<T>(tile.row + row, tile.col);
    if (target.block.cols == 1) {
      std::array<RawMagnitude<T>, kMaxTileCols> largest;
      column_magnitudes(band, input.row_stride, rows, tile.cols, largest.data());
      for (int64_t col = 0; col < tile.cols; ++col) {
        raise(*target.amax.at<float>(i, tile.col + col), widen<T>(largest[col]));
      }
      return;
    }
    for_each_run(target.block.cols, tile.col, tile.cols, [&](int64_t j, int64_t col, int64_t cols) {
      RawMagnitude<T> largest = 0;
      for (int64_t line = 0; line < rows; ++line) {
        largest = larger(largest, largest_magnitude(band + line * input.row_stride + col, cols));
      }
      raise(*target.amax.at<float>(i, j), widen<T>(largest));
    });
  });
}

}  // namespace ottava::cpu
