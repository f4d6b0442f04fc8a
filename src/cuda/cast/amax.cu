// The largest magnitude of each block. One kernel clears the targets and the next raises them
// with atomic maxima, whose order does not matter.
#include "cuda/common/magnitude.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 3;  // every GPU holds this many at once
constexpr int kLoadsInFlight = 4;

OTTAVA_DEVICE bool is_skipped(const AmaxJob& job) { return job.skip != nullptr && *job.skip != 0; }

OTTAVA_DEVICE void clear(const Matrix& amax) {
  if (!amax) return;
  for (int64_t i = grid_thread(); i < amax.rows * amax.cols; i += grid_threads()) {
    *amax.at<float>(i / amax.cols, i % amax.cols) = 0.0F;
  }
}

__global__ void __launch_bounds__(kThreads) clear_kernel(const __grid_constant__ AmaxJob job) {
  clear(job.first.amax);
  clear(job.second.amax);
}

// Takes one amax over aligned, contiguous memory.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    whole_kernel(const __grid_constant__ AmaxJob job) {
  if (is_skipped(job)) return;
  constexpr int kPerVec = 16 / sizeof(T);
  constexpr int kStride = kThreads * kPerVec;
  constexpr int kChunk = kStride * kLoadsInFlight;
  const T* values = static_cast<const T*>(job.input.data) + threadIdx.x * kPerVec;
  const int64_t count = job.input.rows * job.input.cols;
  uint32_t largest = 0;
  int64_t start = int64_t{blockIdx.x} * kChunk;
#pragma unroll 1
  for (; start + kChunk <= count; start += int64_t{gridDim.x} * kChunk) {
    Vec<T, kPerVec> vecs[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) vecs[i] = load<kPerVec>(values + start + i * kStride);
#pragma unroll
    for (const auto& vec : vecs) largest = word_max<T>(largest, folded_magnitudes(vec));
  }
#pragma unroll 1
  for (; start < count; start += kStride) {
    const auto rest =
        load_some<kPerVec>(values + start, count - start - int64_t{threadIdx.x} * kPerVec);
    largest = word_max<T>(largest, folded_magnitudes(rest));
  }
  largest = block_max(widened<T>(largest));
  if (threadIdx.x != 0) return;
  raise_amax(job.first.amax.at<float>(0, 0), largest);
  if (job.second.amax) raise_amax(job.second.amax.at<float>(0, 0), largest);
}

struct LineTarget {
  Lines lines;
  Matrix amax;  // transposed if the lines are columns
};

struct LineTargets {
  LineTarget sides[2];
};

// Half of the threads take a line of the first target each, and half one of the second.
template <class T>
__global__ void __launch_bounds__(kTileThreads)
    tile_kernel(const __grid_constant__ AmaxJob job, const __grid_constant__ LineTargets targets,
                TileGrid grid) {
  if (is_skipped(job)) return;
  __shared__ TileMaxima<T> maxima;
  const Tile tile = grid[blockIdx.x];
  const Patch<T> patch = load_patch<T>(job.input, tile);
  maxima.template measure<false>(row_maxima(patch));
  maxima.template measure<true>(column_maxima(patch));
  __syncthreads();

  const LineTarget& target = targets.sides[threadIdx.x / kTileSide];
  const int line = static_cast<int>(threadIdx.x % kTileSide);
  if (!target.amax) return;
  target.lines.for_each_segment(tile, line, [&](const Segment& segment) {
    const uint32_t largest = maxima.of_block(target.lines, segment.cell, line);
    // What lies beyond the edges measures zero, and has no block.
    if (largest == 0 || (line & (target.lines.height - 1)) != 0) return;
    raise_amax(target.amax.at<float>(segment.block_row, segment.block_col), largest);
  });
}

// The slow path, element by element, for blocks of any shape.
__global__ void __launch_bounds__(kThreads)
    element_kernel(const __grid_constant__ AmaxJob job, AmaxTarget target) {
  if (is_skipped(job)) return;
  const Matrix& input = job.input;
  for (int64_t i = grid_thread(); i < input.rows * input.cols; i += grid_threads()) {
    const int64_t row = i / input.cols;
    const int64_t col = i % input.cols;
    raise_amax(target.amax.at<float>(Block::index(target.block.rows, row),
                                     Block::index(target.block.cols, col)),
               magnitude_bits(input.load(row, col)));
  }
}

int64_t blocks_for(int64_t items) {
  return resident_blocks(items, kThreads, kBlocksPerMultiprocessor);
}

template <class T>
void measure(const Context& context, const AmaxJob& job) {
  const Matrix& input = job.input;
  const int64_t count = input.rows * input.cols;
  const bool whole =
      job.first.block.is_whole() && (!job.second.amax || job.second.block.is_whole());
  if (whole && is_aligned(input.data, 16) && (input.rows == 1 || input.row_stride == input.cols)) {
    const int64_t items = ceil_div(count * size_of(input.dtype), 16 * kLoadsInFlight);
    return launch(context, whole_kernel<T>, blocks_for(items), kThreads, job);
  }
  LineTargets targets;
  int sides = 0;
  for (const AmaxTarget& target : {job.first, job.second}) {
    if (!target.amax) continue;
    if (has_lines(target.block)) {
      const Lines lines(target.block);
      targets.sides[sides++] = {lines, lines.oriented(target.amax)};
    } else {
      launch(context, element_kernel, blocks_for(count), kThreads, job, target);
    }
  }
  const TileGrid grid(input.rows, input.cols);
  if (sides > 0) launch(context, tile_kernel<T>, grid.count(), kTileThreads, job, targets, grid);
}

void amax(const Context& context, const AmaxJob& given) {
  AmaxJob job = given;
  if (!job.first.amax) std::swap(job.first, job.second);
  if (!job.first.amax) return;
  if (!job.accumulate) {
    const auto size = [](const AmaxTarget& target) { return target.amax.rows * target.amax.cols; };
    launch(context, clear_kernel, blocks_for(size(job.first) + size(job.second)), kThreads, job);
  }
  with_float_type(job.input.dtype, [&]<class T>(T) { measure<T>(context, job); });
}

const bool registered = register_kernel(DeviceType::kCuda, &amax);

}  // namespace
}  // namespace ottava::cuda
