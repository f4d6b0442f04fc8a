// RMSNorm, forward and backward. A row is read twice, the second time from cache.
#include <algorithm>
#include <array>

#include "cpu/common/measure.h"
#include "kernels/fused/norm.h"
#include "ottava/backend/fused.h"

namespace ottava::cpu {
namespace {

using fused::kPartialSums;
using fused::Norm;
using fused::NormBackwardJob;
using fused::NormJob;

// Sums term(col) over a row, in the order that kPartialSums describes.
template <class Term>
float row_sum(int64_t cols, const Term& term) {
  alignas(64) std::array<float, 2 * kPartialSums + 64> levels;
  float* partials = levels.data();
  int64_t count = smaller<int64_t>(cols, kPartialSums);
  partials[0] = 0.0F;
  for (int64_t col = 0; col < count; ++col) partials[col] = 0.0F + term(col);
  for (int64_t first = kPartialSums; first < cols; first += kPartialSums) {
    const int64_t more = smaller<int64_t>(cols - first, kPartialSums);
    for (int64_t col = 0; col < more; ++col) partials[col] += term(first + col);
  }
  while (count > 1) {
    if (count % 2 != 0) partials[count++] = 0.0F;
    float* __restrict pairs = partials + count;
    count /= 2;
    for (int64_t i = 0; i < count; ++i) pairs[i] = partials[2 * i] + partials[2 * i + 1];
    partials = pairs;
  }
  return partials[0];
}

template <class T>
float sum_of_squares(const T* x, int64_t cols) {
  return row_sum(cols, [&](int64_t col) { return to_float(x[col]) * to_float(x[col]); });
}

ScratchMatrix gains_of(const Context& context, const Norm& norm, int64_t cols) {
  ScratchMatrix gains(context, DType::kF32, 1, cols);
  auto* gain = gains.at<float>(0, 0);
  if (!norm.weight) {
    std::fill_n(gain, cols, 1.0F);
    return gains;
  }
  context.run(CopyJob{.from = norm.weight, .to = gains});
  for (int64_t col = 0; col < cols; ++col) gain[col] += norm.offset;
  return gains;
}

// Calls `body(In{}, Out{}, band)` on bands of whole rows.
template <class Body>
void for_each_band(const Context& context, const Matrix& input, DType out, const Body& body) {
  with_float_type(input.dtype, [&](auto in_type) {
    with_float_type(out, [&](auto out_type) {
      for_each_tile(context, input.rows, input.cols, {NormBackwardJob::kBandRows, input.cols},
                    [&](Tile band) { body(in_type, out_type, band); });
    });
  });
}

void norm(const Context& context, const NormJob& job) {
  const int64_t cols = job.input.cols;
  const ScratchMatrix gains = gains_of(context, job.norm, cols);
  const fused::Measured& output = job.output;
  for_each_band(context, job.input, output.values.dtype,
                [&]<class In, class Out>(In, Out, Tile band) {
                  const float* gain = gains.at<float>(0, 0);
                  for (int64_t row = band.row; row < band.row + band.rows; ++row) {
                    const In* x = job.input.at<In>(row, 0);
                    Out* __restrict y = output.values.at<Out>(row, 0);
                    const float factor =
                        fused::norm_factor(job.norm, sum_of_squares(x, band.cols), band.cols);
                    for (int64_t col = 0; col < band.cols; ++col) {
                      y[col] = from_float<Out>(to_float(x[col]) * factor * gain[col]);
                    }
                    if (!output.amax) continue;
                    raise_amax(*output.amax.at<float>(output.amax.rows == 1 ? 0 : row, 0),
                               widen<Out>(largest_magnitude(y, band.cols)));
                  }
                });
}

template <class In, class Out>
void backward_band(const NormBackwardJob& job, const float* gain, Tile band) {
  const int64_t cols = band.cols;
  float* __restrict sums = nullptr;
  if (job.band_sums) {
    sums = job.band_sums.at<float>(band.row / NormBackwardJob::kBandRows, 0);
    std::fill_n(sums, cols, 0.0F);
  }
  for (int64_t row = band.row; row < band.row + band.rows; ++row) {
    const In* x = job.input.at<In>(row, 0);
    const Out* dy = job.grad_output.at<Out>(row, 0);
    const float products = row_sum(
        cols, [&](int64_t col) { return to_float(dy[col]) * gain[col] * to_float(x[col]); });
    const fused::NormRow line(job.norm, sum_of_squares(x, cols), products, cols);
    if (job.grad_input) {
      In* __restrict dx = job.grad_input.at<In>(row, 0);
      for (int64_t col = 0; col < cols; ++col) {
        dx[col] = from_float<In>(line.grad_input(to_float(x[col]), to_float(dy[col]), gain[col]));
      }
    }
    if (sums == nullptr) continue;
    for (int64_t col = 0; col < cols; ++col) {
      sums[col] += line.grad_weight(to_float(x[col]), to_float(dy[col]));
    }
  }
}

void norm_backward(const Context& context, const NormBackwardJob& job) {
  const ScratchMatrix gains = gains_of(context, job.norm, job.input.cols);
  for_each_band(context, job.input, job.grad_output.dtype,
                [&]<class In, class Out>(In, Out, Tile band) {
                  backward_band<In, Out>(job, gains.at<float>(0, 0), band);
                });
}

const bool registered =
    register_kernel(DeviceType::kCpu, &norm) && register_kernel(DeviceType::kCpu, &norm_backward);

}  // namespace
}  // namespace ottava::cpu
