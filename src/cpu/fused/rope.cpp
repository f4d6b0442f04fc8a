// RoPE, a row at a time.
#include "kernels/fused/rope.h"
#include "cpu/common/isa.h"

namespace ottava::cpu {
namespace {

using fused::Pair;
using fused::RopeJob;

constexpr int64_t kSmallestShare = 32768;

template <class T>
void rotate_head(const RopeJob job, const T* x, const T* cos, const T* sin, T* __restrict out) {
  const int64_t half = job.cos.cols / 2;
  for (int64_t i = 0; i < half; ++i) {
    const auto pair = [&](const T* head) {
      return Pair{to_float(head[i]), to_float(head[i + half])};
    };
    const Pair rotated = fused::rotate_pair(job, pair(x), pair(cos), pair(sin));
    out[i] = from_float<T>(rotated.first);
    out[i + half] = from_float<T>(rotated.second);
  }
}

void rope(const Context& context, const RopeJob& job) {
  with_float_type(job.input.dtype, [&]<class T>(T) {
    const auto rotate_rows = [&](int64_t begin, int64_t end) {
      vectorised([&] {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t position = row % job.cos.rows;
          for (int64_t col = 0; col < job.input.cols; col += job.cos.cols) {
            rotate_head(job, job.input.at<T>(row, col), job.cos.at<T>(position, 0),
                        job.sin.at<T>(position, 0), job.out.at<T>(row, col));
          }
        }
      });
    };
    context.parallel_for(job.input.rows, ceil_div(kSmallestShare, job.input.cols), rotate_rows);
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &rope);

}  // namespace
}  // namespace ottava::cpu
