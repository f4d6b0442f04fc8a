// RoPE. A block takes a token, and a thread a span of each half of a head.
#include "cuda/common/warp.h"
#include "cuda/fused/span.h"
#include "kernels/fused/rope.h"

namespace ottava::cuda {
namespace {

using fused::Pair;
using fused::RopeJob;

constexpr int kThreads = 256;

template <class T>
struct PairedChannels {
  OTTAVA_DEVICE PairedChannels(const T* from, int half, int count)
      : first(load_some<kSpan>(from, count)), second(load_some<kSpan>(from + half, count)) {}

  OTTAVA_DEVICE Pair operator[](int i) const { return {first.value(i), second.value(i)}; }

  Vec<T, kSpan> first;
  Vec<T, kSpan> second;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    rope_kernel(const __grid_constant__ RopeJob job, unsigned spans_in_half, unsigned spans) {
  const unsigned position = blockIdx.x % static_cast<unsigned>(job.cos.rows);
  const auto half = static_cast<int>(job.cos.cols / 2);
#pragma unroll 1
  for (unsigned span = threadIdx.x; span < spans; span += blockDim.x) {
    const auto channel = static_cast<int>(span % spans_in_half * kSpan);
    const int64_t col = span / spans_in_half * job.cos.cols + channel;
    const int count = half - channel;
    const PairedChannels<T> x(job.input.at<T>(blockIdx.x, col), half, count);
    const PairedChannels<T> cos(job.cos.at<T>(position, channel), half, count);
    const PairedChannels<T> sin(job.sin.at<T>(position, channel), half, count);
    float first[kSpan];
    float second[kSpan];
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const Pair rotated = fused::rotate_pair(job, x[i], cos[i], sin[i]);
      first[i] = rotated.first;
      second[i] = rotated.second;
    }
    T* out = job.out.at<T>(blockIdx.x, col);
    store_some(out, vec_of<T>(first), count);
    store_some(out + half, vec_of<T>(second), count);
  }
}

void rope(const Context& context, const RopeJob& job) {
  require(job.input.cols <= INT32_MAX, "a token is too wide to rotate");
  const int64_t spans_in_half = ceil_div(job.cos.cols / 2, kSpan);
  const int64_t spans = job.input.cols / job.cos.cols * spans_in_half;
  const auto threads = static_cast<int>(smaller<int64_t>(round_up(spans, kWarpSize), kThreads));
  with_float_type(job.input.dtype, [&]<class T>(T) {
    launch(context, rope_kernel<T>, job.input.rows, threads, job,
           static_cast<unsigned>(spans_in_half), static_cast<unsigned>(spans));
  });
}

const bool registered = register_kernel(DeviceType::kCuda, &rope);

}  // namespace
}  // namespace ottava::cuda
