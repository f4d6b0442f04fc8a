// The cast: each tile is read once into fp32, then measured and encoded for each orientation.
#include <algorithm>
#include <array>

#include "cpu/cast/encode.h"
#include "cpu/common/magnitude.h"
#include "cpu/common/tile.h"
#include "cpu/common/transpose.h"
#include "ottava/backend/jobs.h"

namespace ottava::cpu {
namespace {

constexpr int64_t kTileSide = 128;
constexpr int64_t kTileElements = kTileSide * kTileSide;
constexpr int64_t kShortestRun = 32;  // the shortest side, above one, of a block in a tile

// A tile of the stored extent. Rows are zero-filled to `stride`, which whole blocks divide.
struct Staged {
  Tile tile;
  int64_t stride;
  Matrix next_input;  // what the next tile reads and, if its rows are long, writes
  Matrix next_codes;
  alignas(64) std::array<float, kTileElements> values;

  [[nodiscard]] const float* row(int64_t index) const { return &values[index * stride]; }
};

// The scales of the blocks that a tile meets, row by row.
struct TileScales {
  int64_t rows;
  int64_t cols;
  alignas(64) std::array<float, kTileElements> values;
};

template <class T>
void load(const Matrix& input, Staged& staged) {
  const Tile& tile = staged.tile;
  const int64_t cols = std::clamp<int64_t>(input.cols - tile.col, 0, tile.cols);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* __restrict line = &staged.values[row * staged.stride];
    const int64_t present = tile.row + row < input.rows ? cols : 0;
    if (present > 0) {
      const T* source = input.at<T>(tile.row + row, tile.col);

      for (int64_t col = 0; col < present; ++col) line[col] = to_float(source[col]);
    }
    if (present < staged.stride) std::fill(line + present, line + staged.stride, 0.0F);
  }
}

void sum_columns(const Staged& staged, int64_t cols, float* __restrict sums) {
  std::copy_n(staged.row(0), cols, sums);
  for (int64_t row = 1; row < staged.tile.rows; ++row) {
    const float* line = staged.row(row);
    for (int64_t col = 0; col < cols; ++col) sums[col] += line[col];
  }
}

// The amax of each block that fits in a tile.
void measure(const Staged& staged, Block block, TileScales& scales) {
  for (int64_t i = 0; i < scales.rows; ++i) {
    float* amax = &scales.values[i * scales.cols];
    const float* line = staged.row(i * block.rows);
    alignas(64) std::array<float, kMaxTileCols> merged;
    if (block.rows > 1) {
      alignas(64) std::array<uint32_t, kMaxTileCols> largest;
      const int64_t rows = smaller(block.rows, staged.tile.rows - i * block.rows);
      column_magnitudes(line, staged.stride, rows, staged.stride, largest.data());
      for (int64_t col = 0; col < staged.stride; ++col) merged[col] = float_of(largest[col]);
      line = merged.data();
    }
    if (block.cols == 1) {
      std::copy_n(line, scales.cols, amax);
    } else if (block.cols == kShortestRun) {
      for (int64_t j = 0; j < scales.cols; ++j) {
        amax[j] = float_of(largest_magnitude(line + j * kShortestRun, kShortestRun));
      }
    } else {
      for (int64_t j = 0; j < scales.cols; ++j) {
        amax[j] = float_of(largest_magnitude(line + j * kTileSide, kTileSide));
      }
    }
  }
}

template <class T>
void store_scales(const TileScales& scales, const Matrix& out, int64_t row, int64_t col,
                  int64_t first_row, int64_t first_col) {
  const Matrix target = out;  // a copy, which byte stores cannot alias
  const int64_t cols = scales.cols;
  for (int64_t i = first_row; i < scales.rows; ++i) {
    for (int64_t j = first_col; j < cols; ++j) {
      *target.at<T>(row + i, col + j) = from_float<T>(scales.values[i * cols + j]);
    }
  }
}

// Finds the scales of the tile's blocks, and stores those of the blocks that start in it.
void find_scales(const Staged& staged, const CastTarget& target, Scaling scaling,
                 TileScales& scales) {
  const Tile& tile = staged.tile;
  const Block block = target.out.block;
  const int64_t row = Block::index(block.rows, tile.row);
  const int64_t col = Block::index(block.cols, tile.col);
  scales.rows = Block::index(block.rows, tile.row + tile.rows - 1) - row + 1;
  scales.cols = Block::index(block.cols, tile.col + tile.cols - 1) - col + 1;
  if (target.basis || !scaling.needs_amax()) {
    for (int64_t i = 0; i < scales.rows; ++i) {
      for (int64_t j = 0; j < scales.cols; ++j) {
        scales.values[i * scales.cols + j] = target.basis_at(row + i, col + j);
      }
    }
  } else {
    measure(staged, block, scales);
  }
  const int64_t count = scales.rows * scales.cols;
  for (int64_t i = 0; i < count; ++i) scales.values[i] = scaling.scale(scales.values[i]);
}

void publish(const Tile& tile, const Quantized& out, const TileScales& scales) {
  const Block block = out.block;
  const int64_t row = Block::index(block.rows, tile.row);
  const int64_t col = Block::index(block.cols, tile.col);
  const int64_t first_row = row * block.rows == tile.row ? 0 : 1;
  const int64_t first_col = col * block.cols == tile.col ? 0 : 1;
  if (out.scales.dtype == DType::kE8M0) {
    store_scales<E8M0>(scales, out.scales, row, col, first_row, first_col);
  } else {
    store_scales<float>(scales, out.scales, row, col, first_row, first_col);
  }
}

// Asking for the next tile piece by piece keeps memory busy during the arithmetic.
constexpr int64_t kPiece = kLongestEncodedRun;

OTTAVA_INLINE void prefetch_piece(const Matrix& part, int64_t row, int64_t col) {
  if (row >= part.rows || col >= part.cols) return;
  const int64_t size = size_of(part.dtype);
  prefetch(static_cast<const std::byte*>(part.data) + (row * part.row_stride + col) * size,
           smaller(kPiece, part.cols - col) * size);
}

// Consumes `scales`, which become multipliers.
template <class F>
void encode_tile(const Staged& staged, Block block, Dither dither, TileScales& scales,
                 uint8_t* codes, int64_t stride) {
  const Tile tile = staged.tile;
  const int64_t blocks = scales.rows * scales.cols;
  for (int64_t i = 0; i < blocks; ++i) scales.values[i] = multiplier_of(scales.values[i]);

  const Matrix next_input = staged.next_input;
  const Matrix next_codes = staged.next_codes;
  const float* multipliers = scales.values.data();
  for_each_run(block.rows, tile.row, tile.rows, [&](int64_t, int64_t first, int64_t rows) {
    alignas(64) ColumnValues spread;
    const float* __restrict by_column = spread_over_columns(multipliers, block.cols, tile, spread);
    multipliers += scales.cols;
    for (int64_t row = first; row < first + rows; ++row) {
      const float* __restrict line = staged.row(row);
      uint8_t* __restrict out = codes + row * stride;
      for (int64_t start = 0; start < tile.cols; start += kPiece) {
        prefetch_piece(next_input, row, start);
        prefetch_piece(next_codes, row, start);
        const int64_t count = smaller(kPiece, tile.cols - start);
        if (dither) {
          encode_run<F>(line + start, by_column + start, dither.line(tile.row + row),
                        tile.col + start, out + start, static_cast<int>(count));
        } else {
          encode_run<F>(line + start, by_column + start, out + start, count);
        }
      }
    }
  });
}

// A square tile's results are short pieces of many rows, each of which would miss the cache.
OTTAVA_INLINE void prefetch_results(const CastJob& job, const Tile& tile) {
  // Short columns follow each other in memory, where the hardware finds them.
  if (!job.column_major.out || job.column_major.out.codes.col_stride < kTileSide) return;
  for (int64_t col = tile.col; col < tile.col + tile.cols; ++col) {
    prefetch(job.column_major.out.codes.at<uint8_t>(tile.row, col), tile.rows);
  }
  if (!job.row_major.out) return;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    prefetch(job.row_major.out.codes.at<uint8_t>(row, tile.col), tile.cols);
  }
}

void write_orientations(const CastJob& job, const Staged& staged) {
  const Tile& tile = staged.tile;
  TileScales scales;
  alignas(64) std::array<uint8_t, kTileElements> codes;
  for (const CastTarget* target : {&job.row_major, &job.column_major}) {
    const Quantized& out = target->out;
    if (!out) continue;
    const bool transposed = target == &job.column_major;
    const bool staged_codes = transposed || job.same_codes;
    auto* destination = out.codes.at<uint8_t>(tile.row, tile.col);
    if (!transposed || !job.same_codes) {
      find_scales(staged, *target, job.scaling, scales);
      publish(tile, out, scales);
      if (job.same_codes) publish(tile, job.column_major.out, scales);
      with_format(out.format, [&]<class F>(F) {
        encode_tile<F>(staged, out.block, job.dither, scales,
                       staged_codes ? codes.data() : destination,
                       staged_codes ? staged.stride : out.codes.row_stride);
      });
    }
    if (transposed) {
      transpose_bytes(codes.data(), staged.stride, destination, out.codes.col_stride, tile.rows,
                      tile.cols);
    } else if (staged_codes) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        std::copy_n(&codes[row * staged.stride], tile.cols,
                    destination + row * out.codes.row_stride);
      }
    }
  }
}

// Long rows stream best, but transposing, summing columns and measuring tall blocks need height.
Block tile_shape(const CastJob& job) {
  const int64_t block_rows = job.row_major.basis ? 1 : job.row_major.out.block.rows;
  if (job.column_major.out || job.column_sums || block_rows > kShortestRun) {
    return {kTileSide, kTileSide};
  }
  if (block_rows > 1) return {kShortestRun, kTileElements / kShortestRun};
  const int64_t cols = smaller(round_up(job.input.cols, kTileSide), kMaxTileCols);
  return {kTileElements / 4 / cols, cols};
}

Matrix tile_after(const Matrix& matrix, const Tile& tile, Block shape) {
  const bool wraps = tile.col + shape.cols >= matrix.cols;
  const int64_t row = wraps ? tile.row + shape.rows : tile.row;
  const int64_t col = wraps ? 0 : tile.col + shape.cols;
  if (row >= matrix.rows) return {};
  Matrix next = matrix.slice_rows(row, smaller(shape.rows, matrix.rows - row));
  next.data = static_cast<std::byte*>(next.data) + col * size_of(matrix.dtype);
  next.cols = smaller(shape.cols, matrix.cols - col);
  return next;
}

void cast(const Context& context, const CastJob& job) {
  if (job.skip != nullptr && *job.skip != 0) return;
  const Matrix& input = job.input;
  const Quantized& some = job.row_major.out ? job.row_major.out : job.column_major.out;
  const int64_t rows = some ? some.stored_rows() : input.rows;
  const int64_t cols = some ? some.stored_cols() : input.cols;
  const Block shape = tile_shape(job);
  const int64_t run =
      larger(some.block.rows, some.block.cols) == kTileSide ? kTileSide : kShortestRun;

  // One row of sums per band of tiles, so that their order does not depend on the threads.
  ScratchMatrix partial;
  if (job.column_sums) partial = {context, DType::kF32, ceil_div(rows, shape.rows), input.cols};

  for_each_tile(context, rows, cols, shape, [&](Tile tile) {
    Staged staged;
    staged.tile = tile;
    staged.next_input = tile_after(input, tile, shape);
    if (!job.column_major.out) staged.next_codes = tile_after(job.row_major.out.codes, tile, shape);
    staged.stride = round_up(tile.cols, run);
    with_float_type(input.dtype, [&]<class T>(T) { load<T>(input, staged); });
    if (job.amax != nullptr) {
      raise_amax(*job.amax,
                 widen<float>(largest_magnitude(staged.row(0), tile.rows * staged.stride)));
    }
    if (partial) {
      sum_columns(staged, smaller(tile.cols, input.cols - tile.col),
                  partial.at<float>(tile.row / shape.rows, tile.col));
    }
    prefetch_results(job, tile);
    write_orientations(job, staged);
  });

  if (!partial) return;
  float* total = partial.at<float>(0, 0);
  for (int64_t band = 1; band < partial.rows; ++band) {
    const float* sums = partial.at<float>(band, 0);
    for (int64_t col = 0; col < input.cols; ++col) total[col] += sums[col];
  }
  context.run(CopyJob{.from = partial.slice_rows(0, 1), .to = job.column_sums});
}

const bool registered = register_kernel(DeviceType::kCpu, &cast);

}  // namespace
}  // namespace ottava::cpu
