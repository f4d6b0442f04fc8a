// The AdamW update on CUDA, for any way of storing a parameter.
#pragma once

#include "cuda/lanes.h"
#include "cuda/tensor_list.h"
#include "ottava/optim/jobs.h"
#include "ottava/packed_parameter.h"

namespace ottava::cuda {

inline constexpr int kUpdateThreads = kRunThreads;
inline constexpr int64_t kUpdateTile = kUpdateThreads * kRunLength;

/// The most blocks on a multiprocessor that leave a thread enough registers not to spill.
template <class S, class Parameter>
inline constexpr int kUpdateBlocks =
    std::is_same_v<S, optim::HiF8States> || !optim::kHasCodecs<S> ||
            std::is_same_v<Parameter, optim::PackedParameter>
        ? 3
        : 4;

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

/// A rehearsal can skip most runs once it has seen their codes, so a thread loads several at once.
template <class Parameter, bool kRegular>
inline constexpr int kRunsPerThread = kRegular&& optim::kSkipsRehearsals<Parameter> ? 8 : 1;

template <class S, bool kRegular, class Parameter>
OTTAVA_DEVICE void update_tile(const optim::Update<Parameter>& each, optim::Coefficients with,
                               int64_t tile) {
  using Runs = Lanes<S::kBlock, kRegular>;
  constexpr int kRuns = kRunsPerThread<Parameter, kRegular>;
  const int64_t count = each.slot.gradient.count;
  const int64_t first = tile * kRuns * kUpdateTile + threadIdx.x * kRunLength;
  if (first - lane_index() * kRunLength >= count) return;
  if constexpr (kRegular) {  // The compiler drops the branches on what it sees to be constant.
    with.amsgrad = false;
    with.rehearsal = kRuns > 1;
  }
  if constexpr (kRuns == 1) {
    optim::update_run<S, Runs>(each, with, first);
  } else {
    uint32_t wanted = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int64_t at = first + run * kUpdateTile;
      const optim::Extent extent{smaller(at, count - kRunLength), kRunLength};
      const bool skip = each.parameter.template can_skip<S, Runs>(each.slot, with, extent);
      wanted |= (at < count && !skip ? 1U : 0U) << run;
    }
#pragma unroll 1
    for (int64_t at = first; wanted != 0; wanted >>= 1, at += kUpdateTile) {
      if ((wanted & 1) != 0) optim::update_run<S, Runs>(each, with, at);
    }
  }
}

template <class S, bool kRegular, class Parameter>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocks<S, Parameter>)
    update_kernel(const UpdateList<Parameter> list, const optim::Coefficients* coefficients,
                  const optim::Verdict* verdict) {
  if (verdict->skip != 0.0F) return;
  list.for_each_tile(blockIdx.x, gridDim.x, [&](int64_t index, int64_t, int64_t tile) {
    update_tile<S, kRegular>(list.entries[index].item, coefficients[index], tile);
  });
}

/// Whether all of a tensor's runs are full and aligned, and its update is the usual one.
inline bool is_regular(const optim::Slot& slot, const optim::Settings& settings) {
  return !settings.amsgrad && slot.gradient.count % (kWarpSize * kRunLength) == 0 &&
         is_aligned(slot.gradient.values.data, 16);
}

/// Gathers the tensors that one kernel updates.
template <class Parameter, bool kRegular>
class UpdateBatch {
 public:
  void add(const Parameter& parameter, optim::Slot slot) {
    // The kernel reads and writes offloaded moments over the bus, in both directions at once.
    if (slot.offloaded && slot.moments != nullptr) {
      check(cudaHostGetDevicePointer(&slot.moments, slot.moments, 0),
            "reach moments on the host, which must be in pinned memory");
    }
    builder_.add({parameter, slot},
                 ceil_div(slot.gradient.count, kUpdateTile * kRunsPerThread<Parameter, kRegular>));
  }

  void run(const Context& context, const optim::Settings& settings) {
    if (builder_.empty()) return;
    const UpdateList<Parameter> list = builder_.finish(context);
    const Buffer buffer = context.allocate(list.count * sizeof(optim::Coefficients));
    auto* coefficients = static_cast<optim::Coefficients*>(buffer.get());
    launch(context, begin_update_kernel<Parameter>, ceil_div(list.count, kUpdateThreads),
           kUpdateThreads, list, settings, coefficients);
    if (list.tiles == 0) return;

    // Several waves of blocks even out shares that take different times.
    const int64_t blocks = resident_blocks(list.tiles, 1, 24);
    optim::with_states(settings.states, [&]<class S>(S) {
      launch(context, update_kernel<S, kRegular, Parameter>, blocks, kUpdateThreads, list,
             coefficients, settings.verdict);
    });
  }

 private:
  TensorListBuilder<optim::Update<Parameter>> builder_;
};

}  // namespace ottava::cuda
