// Runs of consecutive elements: the unit in which the optimizer is written once for all devices.
//
// A back end supplies a `Lanes` type, which says how a block of elements is shared out. A CPU
// thread holds whole blocks in one run; on CUDA, neighbouring threads hold a run each.
//
//   kCount                          elements in a run
//   kAlwaysFull                     whether no run is short, so that edge cases compile to nothing
//   read(from, count)               a Run of the first `count` elements, then zeros
//   write(to, run, count)           the reverse
//   read_padded, write_padded       the same, for aligned arrays that are padded to kStatePadding
//   prefetch(address)               a hint that a read will follow
//   block_max(bits), block_min      over the runs of a block; all of them must call it
//   leads_block()                   true for one run of each block
#pragma once

#include "kernels/optim/noise.h"
#include "kernels/optim/rounding.h"

#if defined(__CUDA_ARCH__)
#define OTTAVA_EACH_LANE _Pragma("unroll")
#elif defined(__CUDACC__)
#define OTTAVA_EACH_LANE
#else
// A loop that the host compiler unrolls first is vectorised badly, or not at all.
#define OTTAVA_EACH_LANE _Pragma("GCC unroll 1")
#endif

// For a large lambda in an OTTAVA_INLINE function. The CPU back end's flattening can miss one, and
// it then runs without the wide instructions.
#if defined(__CUDACC__)
#define OTTAVA_INLINE_LAMBDA
#else
#define OTTAVA_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace ottava::optim {

template <class T, int Count>
struct alignas(Count * sizeof(T) < 64 ? alignof(T) : 64) Run {
  T values[Count];

  OTTAVA_INLINE T& operator[](int lane) { return values[lane]; }
  OTTAVA_INLINE const T& operator[](int lane) const { return values[lane]; }
};

template <class Lanes>
using Floats = Run<float, Lanes::kCount>;

/// noise_seed of each element of a run.
template <class Lanes>
using Seeds = Run<uint32_t, Lanes::kCount>;

/// The elements of a tensor that one run holds. `count` is short at the tensor's end, zero past it.
struct Extent {
  int64_t first = 0;
  int count = 0;

  template <class Lanes>
  OTTAVA_INLINE static Extent at(int64_t first, int64_t total) {
    if constexpr (Lanes::kAlwaysFull) return {first, Lanes::kCount};
    return {first,
            static_cast<int>(larger<int64_t>(smaller<int64_t>(total - first, Lanes::kCount), 0))};
  }
};

}  // namespace ottava::optim
