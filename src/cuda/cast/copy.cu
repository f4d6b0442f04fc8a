// Copies between strides and dtypes. Kernels walk `to`, and read zeros beyond `from`.
#include "cuda/common/tile.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBytesPerVec = 16;
constexpr int kValuesPerVec = 8;

// `from` is given as it is stored, with contiguous rows, and `to` receives its transpose.
__global__ void __launch_bounds__(kTileThreads, 6)
    transpose_kernel(Matrix from, Matrix to, TileGrid grid) {
  __shared__ StagedTile staged;
  const Tile tile = grid[blockIdx.x];
  staged.put_transposed(load_patch<uint8_t>(from, tile));
  __syncthreads();
  staged.write(to, tile.t());
}

// Both have contiguous rows. Each thread moves one Vec.
template <int N>
__global__ void __launch_bounds__(kThreads) row_kernel(CopyJob job, int64_t vecs_per_row) {
  const auto& [from, to, accumulate] = job;
  const int64_t row = grid_thread() / vecs_per_row;
  const int64_t col = grid_thread() % vecs_per_row * N;
  if (row >= to.rows) return;
  const int64_t source = row * from.row_stride + col;
  const int64_t target = row * to.row_stride + col;
  const int64_t present = row < from.rows ? from.cols - col : 0;
  if constexpr (N == kBytesPerVec) {
    store_some(static_cast<uint8_t*>(to.data) + target,
               load_some<N>(static_cast<const uint8_t*>(from.data) + source, present),
               to.cols - col);
  } else {
    float values[N];
    load_floats(from.data, from.dtype, source, present, values);
    if (accumulate) {
      float held[N];
      load_floats(to.data, to.dtype, target, present, held);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += held[i];
    }
    store_floats(to.data, to.dtype, target, to.cols - col, values);
  }
}

constexpr int kSquareSide = 64;
constexpr int kSquareSteps = kSquareSide * kSquareSide / kThreads;

// Any strides and alignment. A square passes through shared memory, so that neighbouring lanes
// read along the shorter stride of `from` and write along the rows of `to`.
template <class T>
__global__ void __launch_bounds__(kThreads) strided_kernel(CopyJob job, int64_t squares_across) {
  __shared__ float square[kSquareSide][kSquareSide + 1];
  const auto& [from, to, accumulate] = job;
  const int64_t top = blockIdx.x / squares_across * kSquareSide;
  const int64_t left = blockIdx.x % squares_across * kSquareSide;
  const int near = static_cast<int>(threadIdx.x % kSquareSide);
  const int first_far = static_cast<int>(threadIdx.x / kSquareSide);
  const bool down = from.row_stride != 0 && from.row_stride < from.col_stride;
#pragma unroll 8
  for (int step = 0; step < kSquareSteps; ++step) {
    const int far = first_far + step * (kThreads / kSquareSide);
    const int i = down ? near : far;
    const int j = down ? far : near;
    float value = 0.0F;
    if (top + i < from.rows && left + j < from.cols) {
      if constexpr (std::is_same_v<T, uint8_t>) {
        value = *from.at<T>(top + i, left + j);
      } else {
        value = to_float(*from.at<T>(top + i, left + j));
      }
    }
    square[i][j] = value;
  }
  __syncthreads();

  const int64_t col = left + near;
  if (col >= to.cols) return;
  for (int i = first_far; i < kSquareSide && top + i < to.rows; i += kThreads / kSquareSide) {
    const float value = square[i][near];
    if constexpr (std::is_same_v<T, uint8_t>) {
      *to.at<T>(top + i, col) = static_cast<T>(value);
    } else {
      to.store(top + i, col, accumulate ? value + to.load(top + i, col) : value);
    }
  }
}

bool is_contiguous(const Matrix& matrix) {
  return matrix.col_stride == 1 && (matrix.rows == 1 || matrix.row_stride == matrix.cols);
}

// The same copy along the shorter stride of `to`, and as one long row if that is possible.
CopyJob simplified(CopyJob job) {
  auto& [from, to, accumulate] = job;
  if (!from) from = Matrix::dense(to.data, to.dtype, 0, 0);
  if (to.cols == 1 || (to.rows > 1 && to.row_stride < to.col_stride)) {
    from = from.t();
    to = to.t();
  }
  if (from.rows == to.rows && from.cols == to.cols && is_contiguous(from) && is_contiguous(to)) {
    from = Matrix::dense(from.data, from.dtype, 1, from.rows * from.cols);
    to = Matrix::dense(to.data, to.dtype, 1, from.cols);
  }
  return job;
}

void copy(const Context& context, const CopyJob& given) {
  const CopyJob job = simplified(given);
  const Matrix& from = job.from;
  const Matrix& to = job.to;
  const bool bytes = to.dtype == DType::kByte;
  if (!from && is_contiguous(to)) {
    return check(
        cudaMemsetAsync(to.data, 0, to.rows * to.cols * size_of(to.dtype), stream_of(context)),
        "clear memory");
  }
  if (has_aligned_rows(from, 16) && has_aligned_rows(to, 16) && from.dtype != DType::kE8M0 &&
      to.dtype != DType::kE8M0) {
    const int64_t vecs_per_row = ceil_div(to.cols, bytes ? kBytesPerVec : kValuesPerVec);
    return launch(context, bytes ? row_kernel<kBytesPerVec> : row_kernel<kValuesPerVec>,
                  ceil_div(to.rows * vecs_per_row, kThreads), kThreads, job, vecs_per_row);
  }
  if (bytes && from.row_stride == 1 && to.col_stride == 1) {
    const TileGrid grid(to.cols, to.rows);
    return launch(context, transpose_kernel, grid.count(), kTileThreads, from.t(), to, grid);
  }
  auto* kernel = bytes ? strided_kernel<uint8_t> : strided_kernel<E8M0>;
  if (size_of(from.dtype) > 1) {
    kernel = with_float_type(from.dtype, []<class T>(T) { return &strided_kernel<T>; });
  }
  const int64_t across = ceil_div(to.cols, kSquareSide);
  launch(context, kernel, ceil_div(to.rows, kSquareSide) * across, kThreads, job, across);
}

const bool registered = register_kernel(DeviceType::kCuda, &copy);

}  // namespace
}  // namespace ottava::cuda
