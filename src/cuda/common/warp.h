// Where a thread is, and reductions in a fixed order. Every lane of a warp must reach these.
#pragma once

#include "cuda/common/runtime.h"

namespace ottava::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

OTTAVA_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
OTTAVA_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
OTTAVA_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
OTTAVA_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

/// Combines groups of `Lanes` lanes that lie `Stride` apart. Each lane gets its group's result.
template <int Lanes = kWarpSize, int Stride = 1, class T, class Combine>
OTTAVA_DEVICE T warp_reduce(T value, const Combine& combine) {
  static_assert(Lanes * Stride <= kWarpSize, "a group lies within one warp");
#pragma unroll
  for (int distance = Stride; distance < Lanes * Stride; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int Lanes = kWarpSize, int Stride = 1, class T>
OTTAVA_DEVICE T warp_sum(T value) {
  return warp_reduce<Lanes, Stride>(value, [](T a, T b) { return a + b; });
}

/// The maximum of magnitude_bits, which unlike floats keep NaN on top.
template <int Lanes = kWarpSize, int Stride = 1>
OTTAVA_DEVICE uint32_t warp_max(uint32_t value) {
  if constexpr (Lanes == kWarpSize) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
    return warp_reduce<Lanes, Stride>(value, [](uint32_t a, uint32_t b) { return larger(a, b); });
  }
}

/// Gives each thread of a block of whole warps the block's result. Zero must be neutral.
template <class T, class WarpReduce>
OTTAVA_DEVICE T block_reduce(T value, const WarpReduce& reduce) {
  __shared__ T by_warp[kWarpSize];
  value = reduce(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  return reduce(lane_index() < static_cast<int>(blockDim.x / kWarpSize) ? by_warp[lane_index()]
                                                                        : T{});
}

template <class T>
OTTAVA_DEVICE T block_sum(T value) {
  return block_reduce(value, [](T part) { return warp_sum(part); });
}

OTTAVA_DEVICE uint32_t block_max(uint32_t value) {
  return block_reduce(value, [](uint32_t part) { return warp_max(part); });
}

/// Raises an amax that other blocks share. All NaNs become one pattern, as on the CPU.
OTTAVA_DEVICE void raise_amax(float* amax, uint32_t magnitude) {
  atomicMax(reinterpret_cast<uint32_t*>(amax), magnitude > kInfinityBits ? kNanBits : magnitude);
}

}  // namespace ottava::cuda
