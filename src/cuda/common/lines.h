// Scale blocks within a tile.
//
// A tile is 128 lines, its rows or its columns, of four cells with 32 elements each. Kernels that
// work on tiles keep a value (an amax, a scale, a sum) for each cell in shared memory. They take
// blocks whose sides are whole axes or powers of two, one of them a cell or longer.
#pragma once

#include <bit>

#include "cuda/common/tile.h"
#include "ottava/quantized.h"

namespace ottava::cuda {

inline constexpr int kCellShift = 5;
inline constexpr int kCellSize = 1 << kCellShift;
inline constexpr int kLineCells = kTileSide / kCellSize;

/// The side of a block as a shift, which spares the GPU a division; negative if it has none.
inline int shift_of(int64_t extent) {
  if (extent == Block::kWhole) return 62;
  const auto side = static_cast<uint64_t>(extent);
  return std::has_single_bit(side) ? std::countr_zero(side) : -1;
}

/// The longest run of 1, 32 or 128 positions that such blocks never cut.
inline int uncut_run(int64_t extent) {
  if (extent == Block::kWhole || extent >= kTileSide) return kTileSide;
  return extent >= kCellSize ? kCellSize : 1;
}

inline bool has_lines(Block block) {
  return shift_of(block.rows) >= 0 && shift_of(block.cols) >= 0 &&
         (uncut_run(block.rows) > 1 || uncut_run(block.cols) > 1);
}

/// One line's part of a block, within one tile.
struct Segment {
  int cell;           ///< the first of its cells
  int64_t block_row;  ///< where its block is in an `oriented` matrix of blocks
  int64_t block_col;
  bool starts_block;  ///< true of just one segment of a block, among all tiles
};

/// How blocks lie along a tile's lines, for a block shape that passes has_lines.
struct Lines {
  Lines() = default;
  explicit Lines(Block block) : by_column(uncut_run(block.cols) == 1) {
    if (by_column) block = block.t();
    across_shift = shift_of(block.rows);
    along_shift = shift_of(block.cols);
    height = uncut_run(block.rows);
    span = uncut_run(block.cols) / kCellSize;
  }

  /// The matrix with the lines as its rows.
  [[nodiscard]] Matrix oriented(const Matrix& matrix) const {
    return by_column ? matrix.t() : matrix;
  }

  template <class Body>
  OTTAVA_DEVICE void for_each_segment(Tile tile, int line, const Body& body) const {
    const Tile origin = by_column ? tile.t() : tile;
    const int64_t row = origin.row + line;
    const int64_t block_row = row >> across_shift;
    const bool first_line = block_row << across_shift == row;
#pragma unroll 1
    for (int cell = 0; cell < kLineCells; cell += span) {
      const int64_t col = origin.col + cell * kCellSize;
      const int64_t block_col = col >> along_shift;
      body(Segment{cell, block_row, block_col, first_line && block_col << along_shift == col});
    }
  }

  bool by_column = false;
  int across_shift = 0;
  int along_shift = 0;
  int height = 1;  ///< how many neighbouring lines always share a block
  int span = 1;    ///< and how many neighbouring cells
};

/// Shared memory with a value for each cell of a tile.
template <class T>
struct alignas(16) CellTable {
  T cells[kLineCells][kTileSide];

  /// The values for the eight lines of this thread's patch.
  [[nodiscard]] OTTAVA_DEVICE T* of_patch(bool by_column) {
    const int line = by_column ? patch_col() : patch_row();
    return &cells[(by_column ? patch_row() : patch_col()) / kCellSize][line];
  }

  OTTAVA_DEVICE void fill(const Lines& lines, int first_cell, int line, T value) {
    cells[first_cell][line] = value;
    if (lines.span == 1) return;
#pragma unroll
    for (int cell = 1; cell < kLineCells; ++cell) cells[cell][line] = value;
  }
};

/// Multiplies row `index` of a patch by the factors that CellTable::of_patch gave.
OTTAVA_DEVICE void scale_row(float (&values)[kPatchSide], int index,
                             const Vec<float, kPatchSide>& factors, bool by_column) {
#pragma unroll
  for (int j = 0; j < kPatchSide; ++j) {
    values[j] *= by_column ? factors.value(j) : factors.value(index);
  }
}

}  // namespace ottava::cuda
