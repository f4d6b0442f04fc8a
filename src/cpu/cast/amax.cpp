// The largest magnitude of each block, for blocks of any shape.
#include <algorithm>
#include <array>

#include "cpu/common/measure.h"

namespace ottava::cpu {
namespace {

void amax(const Context& context, const AmaxJob& job) {
  if (job.skip != nullptr && *job.skip != 0) return;
  const std::array targets = {job.first, job.second};
  for (const AmaxTarget& target : targets) {
    if (target.amax && !job.accumulate) context.run(CopyJob{.to = target.amax});
  }
  // Each band of tiles raises every column's amax, at the cost of an atomic operation.
  const bool by_column = job.first.block.cols == 1 || job.second.block.cols == 1;
  const Block shape = by_column ? Block{256, kMaxTileCols / 2} : Block{64, kMaxTileCols};
  // Tiles go last to first, so that the cast that follows starts on what is still in cache.
  with_float_type(job.input.dtype, [&]<class T>(T) {
    for_each_tile<Order::kBackwards>(context, job.input.rows, job.input.cols, shape,
                                     [&](Tile tile) {
                                       for (const AmaxTarget& target : targets) {
                                         if (target.amax) measure<T>(job.input, tile, target);
                                       }
                                     });
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &amax);

}  // namespace
}  // namespace ottava::cpu
