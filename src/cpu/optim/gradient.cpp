// The gradients' norm, a step's status, and accumulation in scaled fp16.
#include <mutex>

#include "cpu/common/isa.h"
#include "cpu/optim/lanes.h"
#include "kernels/optim/gradient.h"

namespace ottava::cpu {
namespace {

using optim::kNormLanes;
using optim::kNormTile;

template <int Count, class T>
OTTAVA_INLINE T fold_in_halves(T* sums) {
  if constexpr (Count == 1) {
    return sums[0];
  } else {
    for (int i = 0; i < Count / 2; ++i) sums[i] += sums[i + Count / 2];
    return fold_in_halves<Count / 2>(sums);
  }
}

OTTAVA_INLINE float sum_squares(const optim::Gradient& gradient, int64_t begin, float factor) {
  using Wide = Lanes<kNormLanes>;
  const int64_t end = smaller(begin + kNormTile, gradient.count);
  optim::Floats<Wide> sums{};
  for (int64_t first = begin; first < end; first += kNormLanes) {
    optim::Floats<Wide> values;
    optim::load_dense<Wide>(gradient.values, optim::Extent::at<Wide>(first, end), values);
    for (int i = 0; i < kNormLanes; ++i) sums[i] += (factor * values[i]) * (factor * values[i]);
  }
  return fold_in_halves<kNormLanes>(sums.values);
}

OTTAVA_INLINE double tile_squares(const optim::Gradient& gradient, int64_t begin) {
  return optim::scaled_squares(gradient, [&](float factor) OTTAVA_INLINE_LAMBDA {
    return sum_squares(gradient, begin, factor);
  });
}

void squared_norm(const Context& context, const optim::SquaredNormJob& job) {
  std::vector<int64_t> first_tile = {0};
  for (const optim::Gradient& gradient : job.gradients) {
    first_tile.push_back(first_tile.back() + ceil_div(gradient.count, kNormTile));
  }
  std::vector<double> tiles(first_tile.back());
  const auto size = [&](size_t tensor) { return job.gradients[tensor].count; };
  for_each_share(
      context, job.gradients.size(), size, [&](size_t tensor, int64_t begin, int64_t end) {
        vectorised([&] {
          // A tile belongs to the thread whose share it starts in.
          for (int64_t tile = ceil_div(begin, kNormTile); tile * kNormTile < end; ++tile) {
            tiles[first_tile[tensor] + tile] =
                tile_squares(job.gradients[tensor], tile * kNormTile);
          }
        });
      });

  std::array<double, kNormLanes> sums{};
  for (size_t tile = 0; tile < tiles.size(); ++tile) sums[tile % kNormLanes] += tiles[tile];
  *job.total += job.weight * fold_in_halves<kNormLanes>(sums.data());
}

void step_status(const Context& /*context*/, const optim::StepStatusJob& job) {
  optim::decide_step(job.step_check);
}

void accumulate(const Context& context, const optim::AccumulateJob& job) {
  using Unit = Lanes<kShareUnit>;
  const optim::Accumulation& sum = job.accumulation;
  const float from_scale = optim::old_scale(sum);

  std::mutex mutex;
  uint32_t amax = 0;
  for_each_share(context, sum.count, [&](int64_t begin, int64_t end) {
    uint32_t top = 0;
    vectorised([&] {
      for (int64_t first = begin; first < end; first += Unit::kCount) {
        top = larger(top, optim::measure_sum<Unit>(sum, first, from_scale));
      }
    });
    const std::scoped_lock lock(mutex);
    amax = larger(amax, top);
  });

  const float to_scale = optim::sum_scale(amax);
  for_each_share(context, sum.count, [&](int64_t begin, int64_t end) {
    vectorised([&] {
      for (int64_t first = begin; first < end; first += Unit::kCount) {
        optim::write_sum<Unit>(sum, first, from_scale, to_scale);
      }
    });
  });
  *sum.scale = to_scale;
}

const bool registered = register_kernel(DeviceType::kCpu, &squared_norm) &&
                        register_kernel(DeviceType::kCpu, &step_status) &&
                        register_kernel(DeviceType::kCpu, &accumulate);

}  // namespace
}  // namespace ottava::cpu
