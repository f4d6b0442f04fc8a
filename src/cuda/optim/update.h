// The AdamW update on CUDA, for any store.
#pragma once

#include "cuda/optim/lanes.h"
#include "cuda/optim/tensor_list.h"
#include "kernels/optim/adamw_rule.h"
#include "kernels/optim/update.h"
#include "ottava/backend/optim.h"

namespace ottava::cuda {

inline constexpr int kUpdateThreads = kRunThreads;
inline constexpr int64_t kUpdateTile = kUpdateThreads * kRunLength;

/// A store that needs more registers than a dense one sets this.
template <class Store>
inline constexpr bool kNeedsMoreRegisters = false;

/// The most blocks on a multiprocessor that leave a thread enough registers not to spill.
template <class S, class Store>
inline constexpr int kUpdateBlocks =
    std::is_same_v<S, optim::HiF8States> || !optim::kHasCodecs<S> || kNeedsMoreRegisters<Store> ? 3
                                                                                                : 4;

template <class Store>
using UpdateList = TensorList<optim::Update<Store>>;

template <class Store>
__global__ void __launch_bounds__(kUpdateThreads)
    begin_update_kernel(const UpdateList<Store> list, const optim::Settings settings,
                        bool measure_pass, optim::Coefficients* coefficients) {
  if (grid_thread() >= list.count || settings.status->skip != 0.0F) return;
  coefficients[grid_thread()] =
      optim::begin_update(settings, list.entries[grid_thread()].item.state, measure_pass);
}

/// A measure pass can skip most runs once it has seen their codes, so a thread loads several at
/// once.
template <class Store, bool kRegular>
inline constexpr int kRunsPerThread = kRegular&& optim::kSkipsMeasuring<Store> ? 8 : 1;

template <class S, bool kRegular, class Store>
OTTAVA_DEVICE void update_tile(const optim::Update<Store>& each, optim::Coefficients with,
                               int64_t tile) {
  using Runs = Lanes<S::kBlock, kRegular>;
  constexpr int kRuns = kRunsPerThread<Store, kRegular>;
  const int64_t count = each.state.gradient.count;
  const int64_t first = tile * kRuns * kUpdateTile + threadIdx.x * kRunLength;
  if (first - lane_index() * kRunLength >= count) return;
  if constexpr (kRegular) {  // The compiler drops the branches on what it sees to be constant.
    with.amsgrad = false;
    with.measure_pass = kRuns > 1;
  }
  const optim::AdamWRule<S> rule{each.state, with};
  if constexpr (kRuns == 1) {
    optim::update_run<Runs>(rule, each.parameter, first);
  } else {
    uint32_t wanted = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int64_t at = first + run * kUpdateTile;
      const optim::Extent extent{smaller(at, count - kRunLength), kRunLength};
      const bool skip = each.parameter.template can_skip<Runs>(rule, extent);
      wanted |= (at < count && !skip ? 1U : 0U) << run;
    }
#pragma unroll 1
    for (int64_t at = first; wanted != 0; wanted >>= 1, at += kUpdateTile) {
      if ((wanted & 1) != 0) optim::update_run<Runs>(rule, each.parameter, at);
    }
  }
}

template <class S, bool kRegular, class Store>
__global__ void __launch_bounds__(kUpdateThreads, kUpdateBlocks<S, Store>)
    update_kernel(const UpdateList<Store> list, const optim::Coefficients* coefficients,
                  const optim::StepStatus* status) {
  if (status->skip != 0.0F) return;
  list.for_each_tile(blockIdx.x, gridDim.x, [&](int64_t index, int64_t, int64_t tile) {
    update_tile<S, kRegular>(list.entries[index].item, coefficients[index], tile);
  });
}

/// Whether all of a tensor's runs are full and aligned, and its update is the usual one.
inline bool is_regular(const optim::ParameterState& state, const optim::Settings& settings) {
  return !settings.amsgrad && state.gradient.count % (kWarpSize * kRunLength) == 0 &&
         is_aligned(state.gradient.values.data, 16);
}

/// Gathers the tensors that one kernel updates.
template <class Store, bool kRegular>
class UpdateBatch {
 public:
  void add(const Store& parameter, optim::ParameterState state) {
    // The kernel reads and writes offloaded moments over the bus, in both directions at once.
    if (state.offloaded && state.moments != nullptr) {
      check(cudaHostGetDevicePointer(&state.moments, state.moments, 0),
            "reach moments on the host, which must be in pinned memory");
    }
    builder_.add({parameter, state},
                 ceil_div(state.gradient.count, kUpdateTile * kRunsPerThread<Store, kRegular>));
  }

  void run(const Context& context, const optim::Settings& settings, bool measure_pass) {
    if (builder_.empty()) return;
    const UpdateList<Store> list = builder_.finish(context);
    const Buffer buffer = context.allocate(list.count * sizeof(optim::Coefficients));
    auto* coefficients = static_cast<optim::Coefficients*>(buffer.get());
    launch(context, begin_update_kernel<Store>, ceil_div(list.count, kUpdateThreads),
           kUpdateThreads, list, settings, measure_pass, coefficients);
    if (list.tiles == 0) return;

    // Several waves of blocks even out shares that take different times.
    const int64_t blocks = resident_blocks(list.tiles, 1, 24);
    optim::with_states(settings.states, [&]<class S>(S) {
      launch(context, update_kernel<S, kRegular, Store>, blocks, kUpdateThreads, list, coefficients,
             settings.status);
    });
  }

 private:
  TensorListBuilder<optim::Update<Store>> builder_;
};

}  // namespace ottava::cuda
