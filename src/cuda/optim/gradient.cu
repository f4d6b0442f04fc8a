// The gradients' norm, a step's status, and accumulation in scaled fp16.
#include "cuda/optim/lanes.h"
#include "cuda/optim/tensor_list.h"
#include "kernels/optim/gradient.h"

namespace ottava::cuda {
namespace {

using optim::kNormLanes;
using optim::kNormTile;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlocksPerMultiprocessor = 4;

// A warp sums a tile, and each of its lanes holds this many neighbouring accumulators.
constexpr int kSums = kNormLanes / kWarpSize;

template <class T>
OTTAVA_DEVICE void add_squares(const Vec<T, kSums>& vec, float factor, float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] += (factor * vec.value(i)) * (factor * vec.value(i));
}

template <class T>
OTTAVA_DEVICE void add_tile(const void* data, int64_t begin, int count, float factor,
                            float (&sums)[kSums]) {
  constexpr int kRowsInFlight = 16 / sizeof(T);
  const T* tile = static_cast<const T*>(data) + begin;
  int next = lane_index() * kSums;
  if (is_aligned(tile, 16)) {
    for (int groups = count / (kRowsInFlight * kNormLanes); groups > 0; --groups) {
      Vec<T, kSums> rows[kRowsInFlight];
#pragma unroll
      for (auto& row : rows) {
        row = load<kSums>(tile + next);
        next += kNormLanes;
      }
#pragma unroll
      for (const auto& row : rows) add_squares(row, factor, sums);
    }
  }
  for (; next < count; next += kNormLanes) {
    add_squares(load_some<kSums>(tile + next, count - next), factor, sums);
  }
}

OTTAVA_DEVICE float fold_in_halves(float (&sums)[kSums]) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  static_assert(kSums == 8, "the rest of the fold is written out");
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

/// Every lane of the warp gets the same sum.
OTTAVA_DEVICE float sum_squares(optim::Dense values, int64_t begin, int count, float factor) {
  float sums[kSums] = {};
  if (values.dtype == DType::kF32) {
    add_tile<float>(values.data, begin, count, factor, sums);
  } else if (values.dtype == DType::kBF16) {
    add_tile<BF16>(values.data, begin, count, factor, sums);
  } else {
    add_tile<F16>(values.data, begin, count, factor, sums);
  }
  return fold_in_halves(sums);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    tile_squares_kernel(const TensorList<optim::Gradient> list, double* squares) {
  const auto sum_tile = [&](int64_t index, int64_t tile, int64_t within) {
    const optim::Gradient& gradient = list.entries[index].item;
    const optim::Dense values = gradient.values;
    const int64_t begin = within * kNormTile;
    const int count = static_cast<int>(smaller(gradient.count - begin, int64_t{kNormTile}));
    const double sum = optim::scaled_squares(
        gradient, [&](float factor) { return sum_squares(values, begin, count, factor); });
    if (lane_index() == 0) squares[tile] = sum;
  };
  list.for_each_tile(grid_thread() / kWarpSize, grid_threads() / kWarpSize, sum_tile);
}

__global__ void __launch_bounds__(kNormLanes)
    add_tiles_kernel(const double* squares, int64_t tiles, double weight, double* total) {
  __shared__ double sums[kNormLanes];
  double sum = 0.0;
#pragma unroll 16
  for (int64_t tile = threadIdx.x; tile < tiles; tile += kNormLanes) sum += squares[tile];
  sums[threadIdx.x] = sum;
  for (unsigned half = kNormLanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) *total += weight * sums[0];
}

void squared_norm(const Context& context, const optim::SquaredNormJob& job) {
  TensorListBuilder<optim::Gradient> builder;
  for (const auto& gradient : job.gradients) {
    builder.add(gradient, ceil_div(gradient.count, kNormTile));
  }
  const auto list = builder.finish(context);
  if (list.tiles == 0) return;
  const Buffer buffer = context.allocate(list.tiles * sizeof(double));
  auto* squares = static_cast<double*>(buffer.get());
  launch(context, tile_squares_kernel,
         resident_blocks(list.tiles, kWarps, kBlocksPerMultiprocessor), kThreads, list, squares);
  launch(context, add_tiles_kernel, 1, kNormLanes, squares, list.tiles, job.weight, job.total);
}

__global__ void step_status_kernel(const optim::StepCheck step_check) {
  optim::decide_step(step_check);
}

void step_status(const Context& context, const optim::StepStatusJob& job) {
  launch(context, step_status_kernel, 1, 1, job.step_check);
}

// What the first pass of an accumulation leaves for the second, which replaces the scale.
struct Measurement {
  uint32_t amax;
  float old_scale;
};

using Alone = Lanes<kRunLength>;

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    measure_kernel(const optim::Accumulation sum, Measurement* measurement) {
  const float from_scale = optim::old_scale(sum);
  uint32_t top = 0;
  for (int64_t run = grid_thread(); run * kRunLength < sum.count; run += grid_threads()) {
    top = larger(top, optim::measure_sum<Alone>(sum, run * kRunLength, from_scale));
  }
  top = block_max(top);
  if (threadIdx.x == 0) atomicMax(&measurement->amax, top);
  if (grid_thread() == 0) measurement->old_scale = from_scale;
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    accumulate_kernel(const optim::Accumulation sum, const Measurement* measurement) {
  const float to_scale = optim::sum_scale(measurement->amax);
  const float from_scale = measurement->old_scale;
  // Runs go last to first, to begin with what the first pass left in the cache.
  for (int64_t run = ceil_div(sum.count, kRunLength) - 1 - grid_thread(); run >= 0;
       run -= grid_threads()) {
    optim::write_sum<Alone>(sum, run * kRunLength, from_scale, to_scale);
  }
  if (grid_thread() == 0) *sum.scale = to_scale;
}

void accumulate(const Context& context, const optim::AccumulateJob& job) {
  const Buffer buffer = context.allocate(sizeof(Measurement));
  auto* measurement = static_cast<Measurement*>(buffer.get());
  check(cudaMemsetAsync(measurement, 0, sizeof(Measurement), stream_of(context)), "clear an amax");
  const int64_t runs = larger<int64_t>(ceil_div(job.accumulation.count, kRunLength), 1);
  const int64_t blocks = resident_blocks(runs, kThreads, kBlocksPerMultiprocessor);
  launch(context, measure_kernel, blocks, kThreads, job.accumulation, measurement);
  launch(context, accumulate_kernel, blocks, kThreads, job.accumulation, measurement);
}

const bool registered = register_kernel(DeviceType::kCuda, &squared_norm) &&
                        register_kernel(DeviceType::kCuda, &step_status) &&
                        register_kernel(DeviceType::kCuda, &accumulate);

}  // namespace
}  // namespace ottava::cuda
