// The gate, forward and backward. A block takes a tile, each warp a row of it at a time, and each
// thread keeps the same eight columns, so that amaxes gather in registers.
#include "cuda/common/warp.h"
#include "cuda/fused/span.h"
#include "kernels/fused/activation.h"
#include "ottava/backend/fused.h"

namespace ottava::cuda {
namespace {

using fused::GateJob;
using fused::Measured;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileRows = 64;
constexpr int kTileCols = kWarpSize * kSpan;
static_assert(kTileCols == kThreads, "each thread publishes one column's amax");

// Rounding keeps the order of magnitudes, so only the largest needs it.
template <class T>
OTTAVA_DEVICE void raise_rounded(float* amax, uint32_t magnitude) {
  raise_amax(amax, magnitude_bits(to_float(from_float<T>(float_of(magnitude)))));
}

// Stores one result. Without `kByColumn`, one magnitude stands for all of a thread's columns.
template <class T, bool kByColumn>
struct Writer {
  uint32_t largest[kByColumn ? kSpan : 1] = {};

  OTTAVA_DEVICE void write(const Measured& result, int64_t row, int64_t col,
                           const float (&values)[kSpan]) {
    T* line = static_cast<T*>(result.values.data) + row * result.values.row_stride;
    store_some(line + col, vec_of<T>(values), result.values.cols - col);
    uint32_t in_row = 0;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      in_row = larger(in_row, magnitude_bits(values[i]));
      if constexpr (kByColumn) largest[i] = larger(largest[i], magnitude_bits(values[i]));
    }
    if constexpr (!kByColumn) largest[0] = larger(largest[0], in_row);
    if (result.amax.rows <= 1) return;
    in_row = warp_max(in_row);
    if (lane_index() == 0) raise_rounded<T>(result.amax.at<float>(row, 0), in_row);
  }

  OTTAVA_DEVICE void finish(const Measured& result, int64_t first_col) const {
    if (result.amax.rows == 1) {
      uint32_t overall = 0;
#pragma unroll
      for (const uint32_t magnitude : largest) overall = larger(overall, magnitude);
      overall = block_max(overall);
      if (threadIdx.x == 0) raise_rounded<T>(result.amax.at<float>(0, 0), overall);
    }
    if constexpr (kByColumn) {
      if (result.column_amax) publish_columns(result.column_amax, first_col + threadIdx.x);
    }
  }

  OTTAVA_DEVICE void publish_columns(const Matrix& amax, int64_t col) const {
    // A word of padding for each 32 keeps the strided writes off each other's banks.
    __shared__ uint32_t by_warp[kWarps][kTileCols + kTileCols / kWarpSize];
    const auto padded = [](unsigned index) { return index + index / kWarpSize; };
    __syncthreads();  // an earlier result's columns may still be read
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      by_warp[warp_index()][padded(lane_index() * kSpan + i)] = largest[i];
    }
    __syncthreads();
    uint32_t overall = 0;
#pragma unroll
    for (const auto& columns : by_warp) overall = larger(overall, columns[padded(threadIdx.x)]);
    if (col < amax.cols) raise_rounded<T>(amax.at<float>(0, col), overall);
  }
};

template <class T>
struct Operands {
  Vec<T, kSpan> gate;
  Vec<T, kSpan> up;
  Vec<T, kSpan> grad_hidden;
};

template <class T, bool kBackward>
OTTAVA_DEVICE Operands<T> load_operands(const GateJob& job, int64_t row, int64_t col) {
  Operands<T> operands{load_span<T>(job.gate, row, col), load_span<T>(job.up, row, col), {}};
  if constexpr (kBackward) operands.grad_hidden = load_span<T>(job.hidden.values, row, col);
  return operands;
}

template <class T, bool kBackward, bool kByColumn>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(const __grid_constant__ GateJob job, unsigned tiles_across) {
  const int64_t first_row = int64_t{blockIdx.x / tiles_across} * kTileRows;
  const int64_t first_col = int64_t{blockIdx.x % tiles_across} * kTileCols;
  const int64_t end = smaller(first_row + kTileRows, job.gate.rows);
  const int64_t col = first_col + lane_index() * kSpan;
  Writer<T, kByColumn> hidden_writer;
  Writer<T, kByColumn> gate_writer;
  Writer<T, kByColumn> up_writer;

  // The next row's loads are in flight during this row's arithmetic.
  Operands<T> next =
      load_operands<T, kBackward>(job, smaller(first_row + warp_index(), end - 1), col);
#pragma unroll 1
  for (int64_t row = first_row + warp_index(); row < end; row += kWarps) {
    const Operands<T> in = next;
    if (row + kWarps < end) next = load_operands<T, kBackward>(job, row + kWarps, col);
    float hidden[kSpan];
    if constexpr (kBackward) {
      float grad_gate[kSpan];
      float grad_up[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const auto result = fused::gate_gradients(job.activation, in.gate.value(i), in.up.value(i),
                                                  in.grad_hidden.value(i));
        hidden[i] = result.hidden;
        grad_gate[i] = result.gate;
        grad_up[i] = result.up;
      }
      gate_writer.write(job.grad_gate, row, col, grad_gate);
      up_writer.write(job.grad_up, row, col, grad_up);
      if (!job.recompute) continue;
    } else {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        hidden[i] = fused::gate_value(job.activation, in.gate.value(i), in.up.value(i));
      }
    }
    hidden_writer.write(job.hidden, row, col, hidden);
  }

  hidden_writer.finish(job.hidden, first_col);
  if constexpr (kBackward) {
    gate_writer.finish(job.grad_gate, first_col);
    up_writer.finish(job.grad_up, first_col);
  }
}

void gate(const Context& context, const GateJob& job) {
  const bool backward = static_cast<bool>(job.grad_gate.values);
  const bool by_column =
      job.hidden.column_amax || job.grad_gate.column_amax || job.grad_up.column_amax;
  const int64_t across = ceil_div(job.gate.cols, kTileCols);
  with_float_type(job.gate.dtype, [&]<class T>(T) {
    const auto plain = backward ? gate_kernel<T, true, false> : gate_kernel<T, false, false>;
    const auto columns = backward ? gate_kernel<T, true, true> : gate_kernel<T, false, true>;
    launch(context, by_column ? columns : plain, ceil_div(job.gate.rows, kTileRows) * across,
           kThreads, job, static_cast<unsigned>(across));
  });
}

const bool registered = register_kernel(DeviceType::kCuda, &gate);

}  // namespace
}  // namespace ottava::cuda
