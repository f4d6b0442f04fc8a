// A stable counting sort of a router's choices. Each warp counts a chunk of them, without atomics.
#include "cuda/common/warp.h"
#include "ottava/backend/moe.h"

namespace ottava::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kShortestChunk = 4 * kWarpSize;
constexpr int64_t kMostChunks = 512;

struct Chunks {
  int64_t count;
  int64_t length;
  int32_t* tallies;  // [experts, count]

  [[nodiscard]] OTTAVA_DEVICE int32_t& tally(int64_t expert, int64_t chunk) const {
    return tallies[expert * count + chunk];
  }
};

// A warp for each chunk: tallies its experts, and ranks each choice among its expert's there.
__global__ void __launch_bounds__(kWarpSize) rank_kernel(const RouteJob job, const Chunks chunks) {
  const int64_t chunk = blockIdx.x;
  for (int64_t expert = lane_index(); expert < job.runs.experts; expert += kWarpSize) {
    chunks.tally(expert, chunk) = 0;
  }
  const int64_t end = smaller((chunk + 1) * chunks.length, job.count);
  for (int64_t first = chunk * chunks.length; first < end; first += kWarpSize) {
    const int64_t i = first + lane_index();
    const int64_t expert = i < end ? job.choices[i] : -1;
    const bool known = job.runs.has(expert);
    const unsigned peers = __match_any_sync(kAllLanes, known ? static_cast<unsigned>(expert) : ~0U);
    const int earlier = __popc(peers & ((1U << lane_index()) - 1));
    __syncwarp();  // the tallies are written
    const int32_t seen = known ? chunks.tally(expert, chunk) : 0;
    __syncwarp();  // and read
    if (known) job.places[i] = seen + earlier;
    if (known && earlier == 0) chunks.tally(expert, chunk) = seen + __popc(peers);
  }
}

// One warp calls `put(i, sum before i, sum through i)` for the `count` values of `get(i)`.
template <class Get, class Put>
OTTAVA_DEVICE int32_t running_sums(int64_t count, const Get& get, const Put& put) {
  int32_t total = 0;
  for (int64_t first = 0; first < count; first += kWarpSize) {
    const int64_t i = first + lane_index();
    const int32_t value = i < count ? get(i) : 0;
    int32_t sum = value;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int32_t below = __shfl_sync(kAllLanes, sum, larger(lane_index() - distance, 0));
      if (lane_index() >= distance) sum += below;
    }
    if (i < count) put(i, total + sum - value, total + sum);
    total += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
  return total;
}

// A warp for each expert: a tally becomes that of all earlier chunks, and `ends` takes the sizes.
__global__ void __launch_bounds__(kWarpSize) size_kernel(const RouteJob job, const Chunks chunks) {
  const int64_t expert = blockIdx.x;
  const int32_t size = running_sums(
      chunks.count, [&](int64_t chunk) { return chunks.tally(expert, chunk); },
      [&](int64_t chunk, int32_t before, int32_t) { chunks.tally(expert, chunk) = before; });
  if (lane_index() == 0) job.ends[expert] = size;
}

// One warp turns the sizes into ends.
__global__ void __launch_bounds__(kWarpSize) end_kernel(const RouteJob job) {
  running_sums(
      job.runs.experts, [&](int64_t expert) { return job.runs.padded(job.ends[expert]); },
      [&](int64_t expert, int32_t, int32_t end) { job.ends[expert] = job.stretched(expert, end); });
}

OTTAVA_DEVICE int64_t expert_of_row(const RouteJob& job, int64_t row) {
  int64_t low = 0;
  int64_t high = job.runs.experts - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (job.ends[middle] > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// A thread for each row, and so at least one for each choice.
__global__ void __launch_bounds__(kThreads) place_kernel(const RouteJob job, const Chunks chunks) {
  const int64_t i = grid_thread();
  if (i < job.rows) job.row_experts[i] = expert_of_row(job, i);
  if (i >= job.count) return;
  const int64_t expert = job.choices[i];
  job.places[i] = job.runs.has(expert) ? job.start_of(expert) +
                                             chunks.tally(expert, i / chunks.length) + job.places[i]
                                       : job.rows;
}

void route(const Context& context, const RouteJob& job) {
  const int64_t length =
      round_up(larger(ceil_div(job.count, kMostChunks), kShortestChunk), kWarpSize);
  const int64_t count = larger<int64_t>(ceil_div(job.count, length), 1);
  const Buffer tallies = context.allocate(job.runs.experts * count * int64_t{sizeof(int32_t)});
  const Chunks chunks{count, length, static_cast<int32_t*>(tallies.get())};
  launch(context, rank_kernel, count, kWarpSize, job, chunks);
  launch(context, size_kernel, job.runs.experts, kWarpSize, job, chunks);
  launch(context, end_kernel, 1, kWarpSize, job);
  if (job.rows > 0)
    launch(context, place_kernel, ceil_div(job.rows, kThreads), kThreads, job, chunks);
}

const bool registered = register_kernel(DeviceType::kCuda, &route);

}  // namespace
}  // namespace ottava::cuda
