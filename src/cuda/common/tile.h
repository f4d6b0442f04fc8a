// A block of threads holds a 128x128 tile in registers, and writes its bytes in either orientation.
//
// Each thread has an 8x8 patch. A warp is 4 patches high and 8 wide, so that each of its loads
// takes whole cache lines of 16-bit input, and 32 elements in either direction lie in 4 lanes.
#pragma once

#include "cuda/common/vec.h"
#include "cuda/common/warp.h"

namespace ottava::cuda {

inline constexpr int kTileSide = 128;
inline constexpr int kPatchSide = 8;
inline constexpr int kTileThreads = 256;
inline constexpr int kLanesAcross = 8;

/// The position of a tile's first element.
struct Tile {
  int64_t row;
  int64_t col;

  [[nodiscard]] OTTAVA_DEVICE Tile t() const { return {col, row}; }
};

/// The tiles of a matrix from top to bottom, in bands that are walked column by column. Blocks
/// that run together then touch long runs of memory in the transposed orientation too.
class TileGrid {
 public:
  TileGrid(int64_t rows, int64_t cols)
      : down_(ceil_div(rows, kTileSide)), across_(ceil_div(cols, kTileSide)) {}

  [[nodiscard]] int64_t count() const { return down_ * across_; }

  [[nodiscard]] OTTAVA_DEVICE Tile operator[](uint32_t index) const {
    // `launch` has refused a count that 31 bits do not hold.
    const auto down = static_cast<uint32_t>(down_);
    const auto across = static_cast<uint32_t>(across_);
    const uint32_t first = index / across / kBand * kBand;
    const uint32_t height = smaller(down - first, uint32_t{kBand});
    const uint32_t within = index - first * across;
    return {int64_t{first + within % height} * kTileSide, int64_t{within / height} * kTileSide};
  }

 private:
  static constexpr uint32_t kBand = 8;
  int64_t down_;
  int64_t across_;
};

/// Where this thread's patch starts within its tile.
OTTAVA_DEVICE int patch_row() {
  return (warp_index() / 2 * 4 + lane_index() / kLanesAcross) * kPatchSide;
}

OTTAVA_DEVICE int patch_col() {
  return (warp_index() % 2 * kLanesAcross + lane_index() % kLanesAcross) * kPatchSide;
}

template <class T>
struct Patch {
  Vec<T, kPatchSide> rows[kPatchSide];

  /// Starts a new pass over the patch. The compiler would otherwise keep, and spill, what earlier
  /// passes derived from its elements, although deriving it again takes one instruction.
  OTTAVA_DEVICE void start_pass() {
#pragma unroll
    for (Vec<T, kPatchSide>& row : rows) {
#pragma unroll
      for (uint32_t& word : row.words) asm volatile("" : "+r"(word));
    }
  }
};

/// Whether `first`, and each address a multiple of `stride` elements on, is aligned to `bytes`.
template <class T>
OTTAVA_DEVICE bool are_aligned(const T* first, int64_t stride, int bytes) {
  return (reinterpret_cast<uintptr_t>(first) | stride * sizeof(T)) % bytes == 0;
}

/// Loads this thread's patch from a matrix with contiguous rows, with zeros beyond its edges.
template <class T>
OTTAVA_DEVICE Patch<T> load_patch(const Matrix& matrix, Tile tile) {
  const int64_t row = tile.row + patch_row();
  const int64_t col = tile.col + patch_col();
  const T* first = static_cast<const T*>(matrix.data) + row * matrix.row_stride + col;
  Patch<T> patch;
  const auto load_rows = [&](const auto& load_row) {
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i, first += matrix.row_stride) patch.rows[i] = load_row(i);
  };
  // Away from the edges no load waits for a test, so all are in flight together.
  if (row + kPatchSide > matrix.rows || col + kPatchSide > matrix.cols) {
    load_rows([&](int i) {
      return load_some<kPatchSide>(first, row + i < matrix.rows ? matrix.cols - col : 0);
    });
  } else if (are_aligned(first, matrix.row_stride, Vec<T, kPatchSide>::kAlignment)) {
    load_rows([&](int) { return load<kPatchSide>(first); });
  } else {
    load_rows([&](int) { return load_each<kPatchSide>(first, kPatchSide); });
  }
  return patch;
}

/// Two threads for each row bring a tile of 16-bit elements into the L2 cache.
template <class T>
OTTAVA_DEVICE void prefetch_tile(const Matrix& matrix, Tile tile) {
  const int64_t row = tile.row + threadIdx.x / 2;
  const int64_t col = tile.col + threadIdx.x % 2 * (kTileSide / 2);
  if (sizeof(T) == 2 && row < matrix.rows && col < matrix.cols) prefetch(matrix.at<T>(row, col));
}

OTTAVA_DEVICE Patch<uint8_t> transposed(const Patch<uint8_t>& patch) {
  Patch<uint8_t> result;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int down = quarter / 2;
    const int across = quarter % 2;
    const auto word = [&](int row) { return patch.rows[4 * down + row].words[across]; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t interleave = pair == 0 ? 0x5140 : 0x7362;
      const uint32_t upper = __byte_perm(word(0), word(1), interleave);
      const uint32_t lower = __byte_perm(word(2), word(3), interleave);
      result.rows[4 * across + 2 * pair].words[down] = __byte_perm(upper, lower, 0x5410);
      result.rows[4 * across + 2 * pair + 1].words[down] = __byte_perm(upper, lower, 0x7632);
    }
  }
  return result;
}

/// A tile of bytes in shared memory, on its way from patches to 16-byte stores of whole rows.
/// A barrier goes between `put` and `write`.
struct alignas(16) StagedTile {
  static constexpr int kChunk = 16;

  uint8_t bytes[kTileSide * kTileSide];

  /// Permutes the chunks of each row so that no access has a bank conflict: half a warp puts
  /// either one chunk in each of eight patches' rows, or four chunks in each of two.
  OTTAVA_INLINE static int offset(int row, int col) {
    const int patch = row / kPatchSide % 8;
    return row * kTileSide + (col ^ (patch % 2 * 4 + patch / 2) * kChunk);
  }

  OTTAVA_DEVICE uint8_t& at(int row, int col) { return bytes[offset(row, col)]; }

  OTTAVA_DEVICE void put(const Patch<uint8_t>& patch, int row, int col) {
    uint8_t* first = &at(row, col);
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) store(first + i * kTileSide, patch.rows[i]);
  }

  OTTAVA_DEVICE void put(const Patch<uint8_t>& patch) { put(patch, patch_row(), patch_col()); }

  /// This thread's patch, as `put` left it.
  OTTAVA_DEVICE Patch<uint8_t> get() {
    Patch<uint8_t> patch;
    const uint8_t* first = &at(patch_row(), patch_col());
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) patch.rows[i] = load<kPatchSide>(first + i * kTileSide);
    return patch;
  }

  OTTAVA_DEVICE void put_transposed(const Patch<uint8_t>& patch) {
    put(transposed(patch), patch_col(), patch_row());
  }

  /// Writes the staged bytes to the part of `tile` that lies within a matrix with contiguous rows.
  OTTAVA_DEVICE void write(const Matrix& matrix, Tile tile) const {
    constexpr int kChunks = kTileSide / kChunk;
    constexpr int kRowsAtOnce = kTileThreads / kChunks;
    const int row = static_cast<int>(threadIdx.x / kChunks);
    const int col = static_cast<int>(threadIdx.x % kChunks) * kChunk;
    const int64_t rows_left = matrix.rows - tile.row;
    const int64_t cols_left = matrix.cols - tile.col - col;
    const int64_t step = kRowsAtOnce * matrix.row_stride;
    uint8_t* to =
        static_cast<uint8_t*>(matrix.data) + (tile.row + row) * matrix.row_stride + tile.col + col;
    if (rows_left >= kTileSide && cols_left >= kChunk && are_aligned(to, step, kChunk)) {
#pragma unroll
      for (int i = 0; i < kTileSide; i += kRowsAtOnce, to += step) {
        store(to, load<kChunk>(bytes + offset(row + i, col)));
      }
      return;
    }
#pragma unroll 1
    for (int i = row; i < smaller<int64_t>(rows_left, kTileSide); i += kRowsAtOnce, to += step) {
      store_some(to, load<kChunk>(bytes + offset(i, col)), cols_left);
    }
  }
};

}  // namespace ottava::cuda
