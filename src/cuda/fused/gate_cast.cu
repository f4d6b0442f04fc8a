// The gate with FP8 results, which spares the values a trip through memory. One pass over the
// tiles measures them, unless their scales are known, and another computes them again and encodes.
#include <algorithm>

#include "cuda/common/fp8.h"
#include "cuda/common/magnitude.h"
#include "kernels/fused/activation.h"
#include "ottava/backend/fused.h"

namespace ottava::cuda {
namespace {

using fused::GateCastJob;
using fused::GateCastTarget;

template <class T>
using Row = Vec<T, kPatchSide>;

/// Forward has two inputs and one result, and backward three of each.
template <class T, int kResults>
struct Inputs {
  Row<T> rows[kResults == 1 ? 2 : 3];
};

/// Zeros beyond the edges, whose results are zeros too.
template <class T, int kResults>
OTTAVA_DEVICE Inputs<T, kResults> load_inputs(const GateCastJob& job, int64_t row, int64_t col) {
  Inputs<T, kResults> inputs{};
  if (row >= job.gate.rows || col >= job.gate.cols) return inputs;
  const auto load_row = [&](const Matrix& matrix) {
    return load<kPatchSide>(static_cast<const T*>(matrix.data) + row * matrix.row_stride + col);
  };
  inputs.rows[0] = load_row(job.gate);
  inputs.rows[1] = load_row(job.up);
  if constexpr (kResults > 1) inputs.rows[2] = load_row(job.grad_hidden);
  return inputs;
}

/// Calls `body(result, row of the patch, its values)` over this thread's patch.
template <class T, int kResults, class Body>
OTTAVA_DEVICE void for_each_row(const GateCastJob& job, Tile tile, const Body& body) {
  constexpr int kAhead = sizeof(T) == 2 && kResults == 1 ? 2 : 1;  // rows whose loads are in flight
  const int64_t row = tile.row + patch_row();
  const int64_t col = tile.col + patch_col();
  Inputs<T, kResults> ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) ahead[i] = load_inputs<T, kResults>(job, row + i, col);
#pragma unroll 2
  for (int i = 0; i < kPatchSide; ++i) {
    const Inputs<T, kResults> in = ahead[0];
    ahead[0] = ahead[kAhead - 1];
    if (i + kAhead < kPatchSide) {
      ahead[kAhead - 1] = load_inputs<T, kResults>(job, row + i + kAhead, col);
    }
    float results[kResults][kPatchSide];
#pragma unroll
    for (int j = 0; j < kPatchSide; ++j) {
      const float gate = in.rows[0].value(j);
      const float up = in.rows[1].value(j);
      if constexpr (kResults == 1) {
        results[0][j] = fused::gate_value(job.activation, gate, up);
      } else {
        const auto gradients = fused::gate_gradients(job.activation, gate, up, in.rows[2].value(j));
        results[0][j] = gradients.hidden;
        results[1][j] = gradients.gate;
        results[2][j] = gradients.up;
      }
    }
#pragma unroll
    for (int k = 0; k < kResults; ++k) body(k, i, vec_of<T>(results[k]));
  }
}

/// Every warp raises the same address, so one that would not change it skips the atomic operation.
template <class T>
OTTAVA_DEVICE void raise_from_warp(float* amax, uint32_t magnitudes) {
  const uint32_t largest = warp_max(widened<T>(magnitudes));
  if (amax != nullptr && lane_index() == 0 && largest > bits_of(*amax)) raise_amax(amax, largest);
}

constexpr int kBlocksPerMultiprocessor = 3;

template <class T, int kResults>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 2 : kBlocksPerMultiprocessor)
    measure_kernel(const __grid_constant__ GateCastJob job, TileGrid grid, uint32_t tiles) {
  uint32_t largest[kResults] = {};
  for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    for_each_row<T, kResults>(job, grid[tile], [&](int k, int, const Row<T>& values) {
      largest[k] = word_max<T>(largest[k], folded_magnitudes(values));
    });
  }
#pragma unroll
  for (int k = 0; k < kResults; ++k) raise_from_warp<T>(job.targets[k].measured, largest[k]);
}

template <bool kFinite, class T>
OTTAVA_DEVICE Row<uint8_t> encode_row(const Row<T>& row, NativeFormat format, float multiplier) {
  float values[kPatchSide];
  to_floats(row, values);
  if constexpr (kFinite) {
#pragma unroll
    for (float& value : values) value *= multiplier;
    return format == NativeFormat::kE5M2 ? saturating_codes<E5M2>(values)
                                         : saturating_codes<E4M3>(values);
  } else {
    return format == NativeFormat::kE5M2 ? encode_vec<E5M2>(values, multiplier)
                                         : encode_vec<E4M3>(values, multiplier);
  }
}

OTTAVA_DEVICE float publish_scale(const GateCastTarget& target) {
  if (target.basis == nullptr) return 1.0F;
  const float scale = target.scaling.scale(*target.basis);
  if (grid_thread() != 0) return scale;
#pragma unroll
  for (float* place : target.scales) {
    if (place != nullptr) *place = scale;
  }
  return scale;
}

template <class T, int kResults>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 2 : kBlocksPerMultiprocessor)
    encode_kernel(const __grid_constant__ GateCastJob job, TileGrid grid) {
  if (job.skip != nullptr && *job.skip != 0) return;
  __shared__ StagedTile staged[kResults];
  const Tile tile = grid[gridDim.x - 1 - blockIdx.x];  // the first pass ended there
  float multipliers[kResults];
  uint32_t largest[kResults] = {};
#pragma unroll
  for (int k = 0; k < kResults; ++k) multipliers[k] = multiplier_of(publish_scale(job.targets[k]));

  const auto stage = [&](int k, int i, const Row<uint8_t>& codes) {
    store(&staged[k].at(patch_row(), patch_col()) + i * kTileSide, codes);
  };
  for_each_row<T, kResults>(job, tile, [&](int k, int i, const Row<T>& values) {
    largest[k] = word_max<T>(largest[k], folded_magnitudes(values));
    stage(k, i, encode_row<true>(values, job.targets[k].format, multipliers[k]));
  });
  uint32_t overall = 0;
#pragma unroll
  for (const uint32_t magnitudes : largest) overall = word_max<T>(overall, magnitudes);
  if (widened<T>(overall) >=
      kInfinityBits) {  // NaN or infinity is rare, so the tile is encoded again
    for_each_row<T, kResults>(job, tile, [&](int k, int i, const Row<T>& values) {
      stage(k, i, encode_row<false>(values, job.targets[k].format, multipliers[k]));
    });
  }
  __syncthreads();

  Patch<uint8_t> patches[kResults];
#pragma unroll
  for (int k = 0; k < kResults; ++k) {
    const GateCastTarget& target = job.targets[k];
    if (target.codes) staged[k].write(target.codes, tile);
    patches[k] = staged[k].get();
    raise_from_warp<T>(target.amax, largest[k]);
  }
  if (kResults == 1 && !job.targets[0].codes_t) return;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kResults; ++k) staged[k].put_transposed(patches[k]);
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kResults; ++k) {
    if (job.targets[k].codes_t) staged[k].write(job.targets[k].codes_t, tile.t());
  }
}

template <class T, int kResults>
void run_passes(const Context& context, const GateCastJob& job) {
  const TileGrid grid(job.gate.rows, job.gate.cols);
  const auto is_measured = [](const GateCastTarget& target) { return target.measured != nullptr; };
  if (std::any_of(job.targets, job.targets + kResults, is_measured)) {
    launch(context, measure_kernel<T, kResults>,
           resident_blocks(grid.count(), 1, 4 * kBlocksPerMultiprocessor), kTileThreads, job, grid,
           static_cast<uint32_t>(grid.count()));
  }
  launch(context, encode_kernel<T, kResults>, grid.count(), kTileThreads, job, grid);
}

void gate_cast(const Context& context, const GateCastJob& job) {
  with_float_type(job.gate.dtype, [&]<class T>(T) {
    (job.grad_hidden ? run_passes<T, 3> : run_passes<T, 1>)(context, job);
  });
}

const bool registered = register_kernel(DeviceType::kCuda, &gate_cast);

}  // namespace
}  // namespace ottava::cuda
