// Values to scaled fp16 and back: one tile for each exponent.
#include "kernels/comm/scaled_fp16.h"

#include "cpu/common/tile.h"

namespace ottava::cpu {
namespace {

template <class From, class To>
void scale_run(const From* from, To* to, int64_t count, float multiplier) {
  for (int64_t i = 0; i < count; ++i) to[i] = from_float<To>(to_float(from[i]) * multiplier);
}

template <class From, class To>
void scale_tiles(const Context& context, const ScaledFp16Job& job) {
  for_each_tile(context, job.from.rows, job.from.cols, {1, kScaledFp16Block}, [&](Tile tile) {
    const E8M0 exponent = *job.exponents.at<E8M0>(tile.row, tile.col / kScaledFp16Block);
    scale_run(job.from.at<From>(tile.row, tile.col), job.to.at<To>(tile.row, tile.col), tile.cols,
              block_multiplier(job, exponent));
  });
}

void scale(const Context& context, const ScaledFp16Job& job) {
  with_float_type(job.from.dtype, [&]<class From>(From) {
    with_float_type(job.to.dtype, [&]<class To>(To) { scale_tiles<From, To>(context, job); });
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &scale);

}  // namespace
}  // namespace ottava::cpu
