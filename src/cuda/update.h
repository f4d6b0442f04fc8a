// The AdamW update on CUDA, for any way of storing a parameter.
#pragma once

#include "cuda/lanes.h"
#include "cuda/tensor_list.h"
#include "ottava/optim/jobs.h"

namespace ottava::cuda {

inline constexpr int kUpdateThreads = 128;
inline constexpr int64_t kUpdateTile = kUpdateThreads * kRunLength;

/// The most blocks on a multiprocessor that leave a thread enough registers not to spill.
template <class S>
inline constexpr int kUpdateBlocks = std::is_same_v<S, optim::HiF8States> ? 3 : 4;

template <class Parameter>
using UpdateList = TensorList<optim::Update<Parameter>>;

template <class Parameter>
__global__ void __launch_bounds__(kUpdateThreads)
    begin_update_kernel(const UpdateList<Parameter> list, const optim::Settings settings,
                        optim::Coefficients* coefficients) {
  if (grid_thread() >= list.count || settings.verdict->skip != 0.0F) return;
  coefficients[grid_thread()] =
      optim::begin_update(settings, list.entries[grid_thread()].item.slot);
}

template <class S, class Parameter>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocks<S>)
    update_kernel(const UpdateList<Parameter> list, const optim::Coefficients* coefficients,
                  const optim::Verdict* verdict) {
  if (verdict->skip != 0.0F) return;
  list.for_each_tile(blockIdx.x, gridDim.x, [&](int64_t index, int64_t, int64_t tile) {
    const optim::Update<Parameter>& each = list.entries[index].item;
    const int64_t warp_first = tile * kUpdateTile + warp_index() * kWarpSize * kRunLength;
    if (warp_first >= each.slot.gradient.count) return;
    const optim::Coefficients with = coefficients[index];
    optim::update_run<S, Lanes<S::kBlock>>(each, with, warp_first + lane_index() * kRunLength);
  });
}

template <class Parameter>
void update(const Context& context, const optim::UpdateJob<Parameter>& job) {
  TensorListBuilder<optim::Update<Parameter>> builder;
  for (optim::Update<Parameter> each : job.updates) {
    // The kernel reads and writes offloaded moments over the bus, in both directions at once.
    if (each.slot.offloaded && each.slot.moments != nullptr) {
      check(cudaHostGetDevicePointer(&each.slot.moments, each.slot.moments, 0),
            "reach moments on the host, which must be in pinned memory");
    }
    builder.add(each, ceil_div(each.slot.gradient.count, kUpdateTile));
  }
  const UpdateList<Parameter> list = builder.finish(context);

  const Buffer buffer = context.allocate(list.count * sizeof(optim::Coefficients));
  auto* coefficients = static_cast<optim::Coefficients*>(buffer.get());
  launch(context, begin_update_kernel<Parameter>, ceil_div(list.count, kUpdateThreads),
         kUpdateThreads, list, job.settings, coefficients);
  if (list.tiles == 0) return;

  // Several waves of blocks even out shares that take different times.
  const int64_t blocks = resident_blocks(list.tiles, 1, 24);
  optim::with_states(job.settings.states, [&]<class S>(S) {
    launch(context, update_kernel<S, Parameter>, blocks, kUpdateThreads, list, coefficients,
           job.settings.verdict);
  });
}

}  // namespace ottava::cuda
