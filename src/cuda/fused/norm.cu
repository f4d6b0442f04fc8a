// RMSNorm, forward and backward. A team of threads reads a row to sum it, and again from cache to
// write it. A team is a block, or a warp where one covers the row.
#include <algorithm>

#include "cuda/common/warp.h"
#include "cuda/fused/span.h"
#include "kernels/fused/norm.h"
#include "ottava/backend/fused.h"

namespace ottava::cuda {
namespace {

using fused::NormBackwardJob;
using fused::NormJob;

constexpr int kThreads = fused::kPartialSums / kSpan;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kNarrowCols = kWarpSize * kSpan;

using Span = float[kSpan];

template <bool kNarrow>
struct Team {
  static OTTAVA_DEVICE int64_t index() {
    return kNarrow ? int64_t{blockIdx.x} * kWarps + warp_index() : blockIdx.x;
  }
  static OTTAVA_DEVICE int member() {
    return kNarrow ? lane_index() : static_cast<int>(threadIdx.x);
  }

  /// Calls `body` with the first column of each of this thread's spans.
  template <class Body>
  static OTTAVA_DEVICE void for_each_span(int64_t cols, const Body& body) {
#pragma unroll 1
    for (int64_t col = member() * kSpan; col < cols; col += fused::kPartialSums) body(col);
  }

  /// Adds the team's partial sums in the order that kPartialSums describes.
  static OTTAVA_DEVICE float sum(const Span& partials) {
    const float own = ((partials[0] + partials[1]) + (partials[2] + partials[3])) +
                      ((partials[4] + partials[5]) + (partials[6] + partials[7]));
    return kNarrow ? warp_sum(own) : block_sum(own);
  }
};

/// Spans of the matrices of a norm whose input is T. If `kRegular`, all have that dtype and whole,
/// aligned spans, and there is a weight; testing for each would take half the instructions.
template <class T, bool kRegular>
struct Spans {
  static OTTAVA_DEVICE Vec<T, kSpan> input(const Matrix& matrix, int64_t row, int64_t col) {
    if constexpr (!kRegular) return load_span<T>(matrix, row, col);
    return load<kSpan>(static_cast<const T*>(matrix.data) + row * matrix.row_stride + col);
  }

  static OTTAVA_DEVICE void read(const Matrix& matrix, int64_t row, int64_t col, Span& values) {
    if constexpr (kRegular) return to_floats(input(matrix, row, col), values);
    load_floats(matrix.data, matrix.dtype, row * matrix.row_stride + col, matrix.cols - col,
                values);
  }

  static OTTAVA_DEVICE void write(const Matrix& matrix, int64_t row, int64_t col,
                                  const Span& values) {
    const int64_t offset = row * matrix.row_stride + col;
    if constexpr (kRegular) return store(static_cast<T*>(matrix.data) + offset, vec_of<T>(values));
    store_floats(matrix.data, matrix.dtype, offset, matrix.cols - col, values);
  }

  static OTTAVA_DEVICE void read_gains(const fused::Norm& norm, int64_t col, Span& gains) {
    const bool has_weight = kRegular || norm.weight;
    if (has_weight) read(norm.weight, 0, col, gains);
#pragma unroll
    for (float& gain : gains) gain = has_weight ? gain + norm.offset : 1.0F;
  }
};

bool is_regular(const Matrix& input, std::initializer_list<Matrix> others) {
  const auto fits = [&](const Matrix& matrix) {
    return matrix && matrix.dtype == input.dtype && has_aligned_rows(matrix, 16);
  };
  return input.cols % kSpan == 0 && fits(input) && std::all_of(others.begin(), others.end(), fits);
}

OTTAVA_DEVICE float rounded(float value, DType dtype) {
  if (dtype == DType::kBF16) return to_float(from_float<BF16>(value));
  return dtype == DType::kF16 ? to_float(from_float<F16>(value)) : value;
}

template <class T, bool kNarrow, bool kRegular = false>
__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ NormJob job) {
  using Us = Team<kNarrow>;
  using Io = Spans<T, kRegular>;
  const int64_t row = Us::index();
  const int64_t cols = job.input.cols;
  if (row >= job.input.rows) return;

  Us::for_each_span(cols, [&](int64_t col) { prefetch(job.input.at<T>(row, col)); });
  Span squares = {};
  Us::for_each_span(cols, [&](int64_t col) {
    const auto x = Io::input(job.input, row, col);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) squares[i] += x.value(i) * x.value(i);
  });
  const float factor = fused::norm_factor(job.norm, Us::sum(squares), cols);

  uint32_t largest = 0;
  Us::for_each_span(cols, [&](int64_t col) {
    const auto x = Io::input(job.input, row, col);
    Span y;
    Io::read_gains(job.norm, col, y);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      y[i] *= x.value(i) * factor;
      if (kRegular || col + i < cols) largest = larger(largest, magnitude_bits(y[i]));
    }
    Io::write(job.output.values, row, col, y);
  });

  const Matrix& amax = job.output.amax;
  if (!amax) return;
  largest = kNarrow ? warp_max(largest) : block_max(largest);
  if (Us::member() != 0) return;
  raise_amax(amax.at<float>(amax.rows == 1 ? 0 : row, 0),
             magnitude_bits(rounded(float_of(largest), job.output.values.dtype)));
}

// A team walks down a band. Its column sums stay in shared memory, if they fit in `kSharedCols`.
template <class T, int kSharedCols, bool kRegular = false>
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(const __grid_constant__ NormBackwardJob job) {
  constexpr bool kNarrow = kSharedCols == kNarrowCols;
  using Us = Team<kNarrow>;
  using Io = Spans<T, kRegular>;
  alignas(16) __shared__ float shared_sums[kNarrow ? kWarps : 1][kSharedCols];
  const int64_t band = Us::index();
  const int64_t first = band * NormBackwardJob::kBandRows;
  const int64_t end = smaller(first + NormBackwardJob::kBandRows, job.input.rows);
  const int64_t cols = job.input.cols;

#pragma unroll 1
  for (int64_t row = first; row < end; ++row) {
    Span squares = {};
    Span products = {};
    Us::for_each_span(cols, [&](int64_t col) {
      if (row + 1 < end) {
        prefetch(job.input.at<T>(row + 1, col));
        prefetch(job.grad_output.at<std::byte>(0, 0) +
                 ((row + 1) * job.grad_output.row_stride + col) * size_of(job.grad_output.dtype));
      }
      const auto x = Io::input(job.input, row, col);
      Span dy;
      Span gains;
      Io::read(job.grad_output, row, col, dy);
      Io::read_gains(job.norm, col, gains);
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        squares[i] += x.value(i) * x.value(i);
        products[i] += dy[i] * gains[i] * x.value(i);
      }
    });
    const float square_sum = Us::sum(squares);
    const fused::NormRow line(job.norm, square_sum, Us::sum(products), cols);

    Us::for_each_span(cols, [&](int64_t col) {
      const auto x = Io::input(job.input, row, col);
      Span dy;
      Io::read(job.grad_output, row, col, dy);
      if (job.grad_input) {
        Span dx;
        Io::read_gains(job.norm, col, dx);
#pragma unroll
        for (int i = 0; i < kSpan; ++i) dx[i] = line.grad_input(x.value(i), dy[i], dx[i]);
        Io::write(job.grad_input, row, col, dx);
      }
      if (!job.band_sums) return;
      float* total = job.band_sums.at<float>(band, 0) + col;
      float* held = &shared_sums[kNarrow ? warp_index() : 0][col < kSharedCols ? col : 0];
      Span sums = {};
      if (row != first) {
        to_floats(col < kSharedCols ? load<kSpan>(held) : load_some<kSpan>(total, cols - col),
                  sums);
      }
#pragma unroll
      for (int i = 0; i < kSpan; ++i) sums[i] += line.grad_weight(x.value(i), dy[i]);
      if (col < kSharedCols && row + 1 < end) {
        store(held, vec_of<float>(sums));
      } else {
        store_some(total, vec_of<float>(sums), cols - col);
      }
    });
  }
}

// Gives each of `teams` a warp of a narrow kernel, or as much of a block as its row fills.
template <class Job>
void launch_teams(const Context& context, void (*kernel)(Job), int64_t teams, const Job& job) {
  const int64_t cols = job.input.cols;
  if (cols <= kNarrowCols) return launch(context, kernel, ceil_div(teams, kWarps), kThreads, job);
  const int64_t warps = smaller<int64_t>(ceil_div(cols, kNarrowCols), kWarps);
  launch(context, kernel, teams, static_cast<int>(warps) * kWarpSize, job);
}

void norm(const Context& context, const NormJob& job) {
  with_float_type(job.input.dtype, [&]<class T>(T) {
    const bool narrow = job.input.cols <= kNarrowCols;
    const bool regular = is_regular(job.input, {job.norm.weight, job.output.values});
    const auto wide = regular ? norm_kernel<T, false, true> : norm_kernel<T, false>;
    launch_teams(context, narrow ? norm_kernel<T, true> : wide, job.input.rows, job);
  });
}

void norm_backward(const Context& context, const NormBackwardJob& job) {
  with_float_type(job.input.dtype, [&]<class T>(T) {
    const int64_t cols = job.input.cols;
    auto wide = norm_backward_kernel<T, 8192>;
    if (is_regular(job.input, {job.norm.weight, job.grad_output, job.grad_input})) {
      wide =
          cols <= 4096 ? norm_backward_kernel<T, 4096, true> : norm_backward_kernel<T, 8192, true>;
    }
    launch_teams(context, cols <= kNarrowCols ? norm_backward_kernel<T, kNarrowCols> : wide,
                 ceil_div(job.input.rows, NormBackwardJob::kBandRows), job);
  });
}

const bool registered =
    register_kernel(DeviceType::kCuda, &norm) && register_kernel(DeviceType::kCuda, &norm_backward);

}  // namespace
}  // namespace ottava::cuda
