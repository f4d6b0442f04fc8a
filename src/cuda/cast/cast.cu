// The cast: a tile is read once into registers, measured, encoded, and written in both
// orientations.
#include "cuda/common/fp8.h"
#include "cuda/common/magnitude.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

constexpr int kRowMajor = 0;
constexpr int kColumnMajor = 1;

// Where one orientation of the result goes.
struct Side {
  Matrix codes;  // the stored extent, transposed if need be so that its rows are contiguous
  Lines lines;
  CastTarget oriented;  // transposed if the lines are columns

  [[nodiscard]] OTTAVA_INLINE bool is_wanted() const { return codes.data != nullptr; }
};

struct CastPlan {
  CastJob job;
  Side sides[2];
  bool measures_rows = false;
  bool measures_columns = false;
  uint32_t tiles_ahead = 0;
  Matrix tile_sums;  // a row of column sums for each row of tiles
};

template <class T>
struct CastMemory {
  StagedTile staged[2];
  CellTable<float> multipliers[2];
  CellTable<float> sums;
  TileMaxima<T> maxima;
  uint32_t warp_maxima[kTileThreads / kWarpSize];
};

OTTAVA_DEVICE void store_scale(const Matrix& scales, int64_t row, int64_t col, float scale) {
  if (scales.dtype == DType::kF32) {
    *scales.at<float>(row, col) = scale;
  } else {
    *scales.at<E8M0>(row, col) = from_float<E8M0>(scale);
  }
}

// Half of the threads take a line of one side each, and half a line of the other.
template <bool Measured, class T>
OTTAVA_DEVICE void find_scales(const CastPlan& plan, Tile tile, CastMemory<T>& memory) {
  const Side& side = plan.sides[threadIdx.x / kTileSide];
  CellTable<float>& multipliers = memory.multipliers[threadIdx.x / kTileSide];
  const int line = static_cast<int>(threadIdx.x % kTileSide);
  const Matrix& scales = side.oriented.out.scales;
  if (!side.is_wanted()) return;
  // A line's four MX scales go in one store if they are neighbours, since each costs a sector.
  const bool in_fours = scales.dtype == DType::kE8M0 && side.lines.along_shift == kCellShift &&
                        scales.cols % kLineCells == 0 && has_aligned_rows(scales, kLineCells);
  uint32_t four = 0;
  side.lines.for_each_segment(tile, line, [&](const Segment& segment) {
    const float basis = Measured ? float_of(memory.maxima.of_block(side.lines, segment.cell, line))
                                 : side.oriented.basis_at(segment.block_row, segment.block_col);
    const float scale = plan.job.scaling.scale(basis);
    if (segment.starts_block && segment.block_row < scales.rows &&
        segment.block_col < scales.cols) {
      four |= uint32_t{from_float<E8M0>(scale).bits} << (8 * segment.cell);
      if (!in_fours) {
        store_scale(scales, segment.block_row, segment.block_col, scale);
      } else if (segment.cell == kLineCells - 1) {
        *reinterpret_cast<uint32_t*>(
            scales.at<E8M0>(segment.block_row, segment.block_col - segment.cell)) = four;
      }
    }
    multipliers.fill(side.lines, segment.cell, line, multiplier_of(scale));
  });
}

template <class T>
OTTAVA_DEVICE void sum_cells(const Patch<T>& patch, CellTable<float>& table) {
  float sums[kPatchSide];
#pragma unroll
  for (int j = 0; j < kPatchSide; ++j) {
    float sum = patch.rows[0].value(j);
#pragma unroll
    for (int i = 1; i < kPatchSide; ++i) sum += patch.rows[i].value(j);
    sums[j] = warp_sum<kCellSize / kPatchSide, kLanesAcross>(sum);
  }
  if (lane_index() < kLanesAcross) store(table.of_patch(true), vec_of<float>(sums));
}

// The tile's share of the amax and of the column sums, each from warps of its own.
template <class T>
OTTAVA_DEVICE void publish_by_products(const CastPlan& plan, Tile tile,
                                       const CastMemory<T>& memory) {
  const int thread = static_cast<int>(threadIdx.x);
  if (plan.job.amax != nullptr && thread == kTileSide) {
    uint32_t largest = 0;
    for (const uint32_t of_warp : memory.warp_maxima) largest = larger(largest, of_warp);
    raise_amax(plan.job.amax, largest);
  }
  if (plan.tile_sums.data != nullptr && thread < kTileSide &&
      tile.col + thread < plan.tile_sums.cols) {
    float sum = 0.0F;
    for (const auto& cell : memory.sums.cells) sum += cell[thread];
    *plan.tile_sums.at<float>(tile.row / kTileSide, tile.col + thread) = sum;
  }
}

template <bool ByColumn, bool Dithered, class F, class T>
OTTAVA_DEVICE Patch<uint8_t> encode_patch(Patch<T>& patch, CellTable<float>& multipliers,
                                          const CodeTable<F>& table, Dither dither, Tile tile) {
  const auto factors = load<kPatchSide>(multipliers.of_patch(ByColumn));
  Patch<uint8_t> codes;
  patch.start_pass();
#pragma unroll
  for (int i = 0; i < kPatchSide; ++i) {
    float values[kPatchSide];
    to_floats(patch.rows[i], values);
    scale_row(values, i, factors, ByColumn);
    if constexpr (Dithered) {
      codes.rows[i] = dithered_codes<F>(values, dither.line(tile.row + patch_row() + i),
                                        tile.col + patch_col());
    } else if constexpr (kHasInstruction<F> || !kFitsCodeTable<F>) {
      codes.rows[i] = saturating_codes<F>(values);
    } else {
      codes.rows[i] = table.codes(values);
    }
  }
  return codes;
}

// Gives NaN and infinity their own codes among those that this thread has staged. It is rare, so
// it reads the patch again rather than hold registers for it.
template <class F, class T>
OTTAVA_DEVICE void stage_non_finite(const Matrix& input, Tile tile, CastMemory<T>& memory) {
#pragma unroll 1
  for (int i = 0; i < kPatchSide * kPatchSide; ++i) {
    const int row = patch_row() + i / kPatchSide;
    const int col = patch_col() + i % kPatchSide;
    if (tile.row + row >= input.rows || tile.col + col >= input.cols) continue;
    const float value = to_float(*input.at<T>(tile.row + row, tile.col + col));
    if (is_finite(value)) continue;
    memory.staged[kRowMajor].at(row, col) = memory.staged[kColumnMajor].at(col, row) =
        non_finite_code<F>(value);
  }
}

// A patch of fp32 takes twice the registers, and keeps twice the bytes in flight.
template <class T, bool Dithered>
constexpr int kBlocksPerMultiprocessor = sizeof(T) == 4 || Dithered ? 2 : 3;

template <class F, class T, bool Dithered>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerMultiprocessor<T, Dithered>)
    tile_kernel(const __grid_constant__ CastPlan plan, TileGrid grid) {
  const CastJob& job = plan.job;
  if (job.skip != nullptr && *job.skip != 0) return;
  __shared__ CastMemory<T> memory;
  __shared__ CodeTable<F> table;

  // Load. Backwards, because the last pass over the input has left its end in the L2 cache.
  const Tile tile = grid[gridDim.x - 1 - blockIdx.x];
  Patch<T> patch = load_patch<T>(job.input, tile);
  if (blockIdx.x + plan.tiles_ahead < gridDim.x) {
    prefetch_tile<T>(job.input, grid[gridDim.x - 1 - blockIdx.x - plan.tiles_ahead]);
  }
  if constexpr (!kHasInstruction<F> && kFitsCodeTable<F> && !Dithered) table.fill();
  const bool measures = plan.measures_rows || plan.measures_columns;
  if (!measures) find_scales<false>(plan, tile, memory);

  // Measure.
  const Vec<T, kPatchSide> of_columns = column_maxima(patch);
  const uint32_t own_largest = widened<T>(folded_magnitudes(of_columns));
  const uint32_t warp_largest = warp_max(own_largest);
  if (lane_index() == 0) memory.warp_maxima[warp_index()] = warp_largest;
  if (plan.measures_columns) memory.maxima.template measure<true>(of_columns);
  patch.start_pass();
  if (plan.measures_rows) memory.maxima.template measure<false>(row_maxima(patch));
  if (plan.tile_sums.data != nullptr) sum_cells(patch, memory.sums);
  __syncthreads();
  publish_by_products(plan, tile, memory);
  if (measures) {
    find_scales<true>(plan, tile, memory);
    __syncthreads();
  }

  // Encode, once if the orientations share their codes.
#pragma unroll
  for (int index = kRowMajor; index <= kColumnMajor; ++index) {
    const Side& side = plan.sides[index];
    if (!side.is_wanted() || (index == kColumnMajor && job.same_codes)) continue;
    CellTable<float>& multipliers = memory.multipliers[index];
    const auto codes =
        side.lines.by_column
            ? encode_patch<true, Dithered>(patch, multipliers, table, job.dither, tile)
            : encode_patch<false, Dithered>(patch, multipliers, table, job.dither, tile);
    if (index == kRowMajor) memory.staged[kRowMajor].put(codes);
    if (index == kColumnMajor || job.same_codes) memory.staged[kColumnMajor].put_transposed(codes);
  }
  if (own_largest >= kInfinityBits) stage_non_finite<F>(job.input, tile, memory);
  __syncthreads();

  // Store.
#pragma unroll
  for (int index = kRowMajor; index <= kColumnMajor; ++index) {
    const Side& side = plan.sides[index];
    if (side.is_wanted())
      memory.staged[index].write(side.codes, index == kRowMajor ? tile : tile.t());
  }
}

// A block adds up 32 columns; each of its warps takes some of the rows.
__global__ void __launch_bounds__(kTileThreads) total_kernel(Matrix tile_sums, Matrix totals) {
  constexpr int kWarps = kTileThreads / kWarpSize;
  __shared__ float by_warp[kWarps][kWarpSize];
  const int64_t col = int64_t{blockIdx.x} * kWarpSize + lane_index();
  const int64_t rows = col < totals.cols ? tile_sums.rows : 0;
  float sum = 0.0F;
#pragma unroll 8
  for (int64_t row = warp_index(); row < rows; row += kWarps) sum += *tile_sums.at<float>(row, col);
  by_warp[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() != 0 || col >= totals.cols) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += by_warp[warp][lane_index()];
  totals.store(0, col, sum);
}

// The slow path, for blocks of any shape. It writes one orientation whose rows are contiguous.
template <class F>
__global__ void __launch_bounds__(kTileThreads)
    element_kernel(Matrix input, Scaling scaling, Dither dither, CastTarget target,
                   const int32_t* skip) {
  if (skip != nullptr && *skip != 0) return;
  const Quantized& out = target.out;
  const int64_t cols = out.stored_cols();
  for (int64_t i = grid_thread(); i < out.stored_rows() * cols; i += grid_threads()) {
    const int64_t row = i / cols;
    const int64_t col = i % cols;
    const int64_t block_row = Block::index(out.block.rows, row);
    const int64_t block_col = Block::index(out.block.cols, col);
    const float scale = scaling.scale(target.basis_at(block_row, block_col));
    // A whole axis has extent -1 and index 0, so this finds its start too.
    if (row == block_row * out.block.rows && col == block_col * out.block.cols) {
      store_scale(out.scales, block_row, block_col, scale);
    }
    const float value = row < input.rows && col < input.cols ? input.load(row, col) : 0.0F;
    const float multiplier = multiplier_of(scale);
    *out.codes.at<uint8_t>(row, col) =
        dither ? encode<F>(value, multiplier, dither.line(row).lift(col))
               : encode<F>(value, multiplier);
  }
}

CastTarget transposed(const CastTarget& target) { return {target.out.t(), target.basis.t()}; }

template <class F>
void cast_to(const Context& context, const CastJob& job) {
  CastPlan plan{job};
  for (const int index : {kRowMajor, kColumnMajor}) {
    const CastTarget& target = index == kRowMajor ? job.row_major : job.column_major;
    if (!target.out) continue;
    const CastTarget by_rows = index == kRowMajor ? target : transposed(target);
    Matrix codes = by_rows.out.codes;
    codes.rows = by_rows.out.stored_rows();
    codes.cols = by_rows.out.stored_cols();
    if (!has_lines(target.out.block)) {
      launch(context, element_kernel<F>, resident_blocks(codes.rows * codes.cols, kTileThreads, 4),
             kTileThreads, index == kRowMajor ? job.input : job.input.t(), job.scaling,
             index == kRowMajor ? job.dither : job.dither.t(), by_rows, job.skip);
      continue;
    }
    const Lines lines(target.out.block);
    plan.sides[index] = {codes, lines, lines.by_column ? transposed(target) : target};
    if (!target.basis && job.scaling.needs_amax()) {
      (lines.by_column ? plan.measures_columns : plan.measures_rows) = true;
    }
  }
  if (!plan.sides[0].is_wanted() && !plan.sides[1].is_wanted() && job.amax == nullptr &&
      !job.column_sums)
    return;

  static_assert(kTileSide % kPadding == 0, "the input's tiles must cover the padding too");
  const Matrix& input = job.input;
  const TileGrid grid(input.rows, input.cols);
  ScratchMatrix tile_sums;
  if (job.column_sums)
    tile_sums = {context, DType::kF32, ceil_div(input.rows, kTileSide), input.cols};
  plan.tile_sums = tile_sums;
  plan.tiles_ahead = current_device().multiprocessors;
  with_float_type(input.dtype, [&]<class T>(T) {
    launch(context, job.dither ? tile_kernel<F, T, true> : tile_kernel<F, T, false>, grid.count(),
           kTileThreads, plan, grid);
  });
  if (!job.column_sums) return;
  launch(context, total_kernel, ceil_div(input.cols, kWarpSize), kTileThreads, plan.tile_sums,
         job.column_sums);
}

void cast(const Context& context, const CastJob& job) {
  const Quantized& some = job.row_major.out ? job.row_major.out : job.column_major.out;
  with_format(some.format, [&]<class F>(F) { cast_to<F>(context, job); });
}

const bool registered = register_kernel(DeviceType::kCuda, &cast);

}  // namespace
}  // namespace ottava::cuda
