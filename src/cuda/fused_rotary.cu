// Rotary positions. A block takes a token, and a thread a span of each half of a head.
#include "cuda/span.h"
#include "cuda/warp.h"
#include "ottava/fused/rotary.h"

namespace ottava::cuda {
namespace {

using fused::Pair;
using fused::RotaryJob;

constexpr int kThreads = 256;

template <class T>
struct Halves {
  OTTAVA_DEVICE Halves(const T* from, int half, int count)
      : first(load_some<kSpan>(from, count)), second(load_some<kSpan>(from + half, count)) {}

  OTTAVA_DEVICE Pair operator[](int i) const { return {first.value(i), second.value(i)}; }

  Pack<T, kSpan> first;
  Pack<T, kSpan> second;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    rotary_kernel(const __grid_constant__ RotaryJob job, unsigned spans_in_half, unsigned spans) {
  const unsigned position = blockIdx.x % static_cast<unsigned>(job.cos.rows);
  const auto half = static_cast<int>(job.cos.cols / 2);
#pragma unroll 1
  for (unsigned span = threadIdx.x; span < spans; span += blockDim.x) {
    const auto channel = static_cast<int>(span % spans_in_half * kSpan);
    const int64_t col = span / spans_in_half * job.cos.cols + channel;
    const int count = half - channel;
    const Halves<T> x(job.input.at<T>(blockIdx.x, col), half, count);
    const Halves<T> cos(job.cos.at<T>(position, channel), half, count);
    const Halves<T> sin(job.sin.at<T>(position, channel), half, count);
    float first[kSpan];
    float second[kSpan];
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const Pair turned = job.turn(x[i], cos[i], sin[i]);
      first[i] = turned.first;
      second[i] = turned.second;
    }
    T* out = job.out.at<T>(blockIdx.x, col);
    store_some(out, pack_of<T>(first), count);
    store_some(out + half, pack_of<T>(second), count);
  }
}

void rotary(const Context& context, const RotaryJob& job) {
  require(job.input.cols <= INT32_MAX, "a token is too wide to rotate");
  const int64_t spans_in_half = ceil_div(job.cos.cols / 2, kSpan);
  const int64_t spans = job.input.cols / job.cos.cols * spans_in_half;
  const auto threads = static_cast<int>(smaller<int64_t>(round_up(spans, kWarpSize), kThreads));
  with_float_type(job.input.dtype, [&]<class T>(T) {
    launch(context, rotary_kernel<T>, job.input.rows, threads, job,
           static_cast<unsigned>(spans_in_half), static_cast<unsigned>(spans));
  });
}

const bool registered = register_kernel(DeviceType::kCuda, &rotary);

}  // namespace
}  // namespace ottava::cuda
