// Codes back to values. A table in shared memory decodes them, at one speed for all formats and
// on GPUs without FP8 instructions, which are those that decode most.
#include "cuda/common/lines.h"
#include "kernels/cast/rescale.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

OTTAVA_DEVICE float factor_at(const Matrix& scales, int64_t row, int64_t col, bool exponent_only) {
  const float scale = scales.load(row, col);
  return exponent_only ? exponent_part(scale) : scale;
}

template <class F>
__global__ void __launch_bounds__(kTileThreads, 4)
    tile_kernel(const __grid_constant__ DecodeJob job, Lines lines, Matrix scales, TileGrid grid) {
  static_assert(kTileThreads == 256, "each thread decodes one code for the table");
  __shared__ float table[kTileThreads];
  __shared__ CellTable<float> cell_factors;
  const Tile tile = grid[blockIdx.x];
  const Patch<uint8_t> codes = load_patch<uint8_t>(job.input.codes, tile);
  table[threadIdx.x] = F::decode(threadIdx.x);
  if (const int line = static_cast<int>(threadIdx.x); line < kTileSide) {
    lines.for_each_segment(tile, line, [&](const Segment& at) {
      const bool inside = at.block_row < scales.rows && at.block_col < scales.cols;
      cell_factors.fill(
          lines, at.cell, line,
          inside ? factor_at(scales, at.block_row, at.block_col, job.exponent_only) : 0.0F);
    });
  }
  __syncthreads();

  const auto factors = load<kPatchSide>(cell_factors.of_patch(lines.by_column));
  const Matrix& out = job.out;
  bool within_range = true;
#pragma unroll
  for (int j = 0; j < kPatchSide; ++j) {
    within_range = within_range && stays_in_range<F>(factors.value(j), out.dtype);
  }
  const int64_t row = tile.row + patch_row();
  const int64_t col = tile.col + patch_col();
#pragma unroll
  for (int i = 0; i < kPatchSide; ++i) {
    if (row + i >= out.rows) break;
    float values[kPatchSide];
#pragma unroll
    for (int j = 0; j < kPatchSide; ++j) values[j] = table[codes.rows[i].raw(j)];
    if (within_range) {
      scale_row(values, i, factors, lines.by_column);
    } else {
#pragma unroll
      for (int j = 0; j < kPatchSide; ++j) {
        const float factor = lines.by_column ? factors.value(j) : factors.value(i);
        values[j] = rescale(values[j], factor, out.dtype);
      }
    }
    store_floats(out.data, out.dtype, (row + i) * out.row_stride + col, out.cols - col, values);
  }
}

// The slow path, element by element, for blocks of any shape.
template <class F>
__global__ void __launch_bounds__(kTileThreads)
    element_kernel(const __grid_constant__ DecodeJob job) {
  const Quantized& input = job.input;
  for (int64_t i = grid_thread(); i < job.out.rows * job.out.cols; i += grid_threads()) {
    const int64_t row = i / job.out.cols;
    const int64_t col = i % job.out.cols;
    const float factor = factor_at(input.scales, Block::index(input.block.rows, row),
                                   Block::index(input.block.cols, col), job.exponent_only);
    const float value = F::decode(*input.codes.at<uint8_t>(row, col));
    job.out.store(row, col, rescale(value, factor, job.out.dtype));
  }
}

void decode(const Context& context, const DecodeJob& job) {
  with_format(job.input.format, [&]<class F>(F) {
    if (!has_lines(job.input.block)) {
      const int64_t blocks = resident_blocks(job.out.rows * job.out.cols, kTileThreads, 8);
      return launch(context, element_kernel<F>, blocks, kTileThreads, job);
    }
    const Lines lines(job.input.block);
    const TileGrid grid(job.out.rows, job.out.cols);
    launch(context, tile_kernel<F>, grid.count(), kTileThreads, job, lines,
           lines.oriented(job.input.scales), grid);
  });
}

const bool registered = register_kernel(DeviceType::kCuda, &decode);

}  // namespace
}  // namespace ottava::cuda
