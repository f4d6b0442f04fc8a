// The optimizer's runs on CUDA (see kernels/optim/run.h).
#pragma once

#include "cuda/common/vec.h"
#include "cuda/common/warp.h"
#include "kernels/optim/run.h"
#include "kernels/optim/states.h"

namespace ottava::cuda {

/// A thread's run is one 16-byte access of codes.
inline constexpr int kRunLength = 16;
static_assert(optim::kStatePadding % kRunLength == 0, "padding makes a short run of states whole");

inline constexpr int kRunThreads = 128;  ///< the size of a block whose runs are regular

OTTAVA_DEVICE uint4* warp_stage() {
  __shared__ uint4 chunks[kRunThreads / kWarpSize][kWarpSize * kRunLength * sizeof(float) / 16];
  return chunks[warp_index()];
}

/// Stores a warp's consecutive runs. One wider than 16 bytes goes through shared memory, because
/// each of its stores would fill half a sector, and cost the L2 cache as much as a whole one.
template <class T>
OTTAVA_DEVICE void store_together(T* to, const Vec<T, kRunLength>& vec) {
  constexpr int kChunks = Vec<T, kRunLength>::kWords / 4;
  if constexpr (kChunks == 1) {
    store(to, vec);
  } else {
    const auto staged = [](unsigned chunk) -> uint4& {
      return warp_stage()[chunk ^ (chunk / 8 % kChunks)];  // this avoids bank conflicts
    };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t* words = &vec.words[4 * i];
      staged(threadIdx.x % kWarpSize * kChunks + i) = {words[0], words[1], words[2], words[3]};
    }
    __syncwarp();
    uint4* first = reinterpret_cast<uint4*>(to) - lane_index() * (kChunks - 1);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) first[i * kWarpSize] = staged(i * kWarpSize + lane_index());
  }
}

/// Neighbouring threads of a warp hold a block of `Block` elements between them.
/// If `Regular`, every run is full and 16-byte aligned, and a warp's threads write together.
template <int Block, bool Regular = false>
struct Lanes {
  static constexpr int kCount = kRunLength;
  static constexpr int kThreads = Block / kCount;
  static constexpr bool kAlwaysFull = Regular;

  template <class T>
  OTTAVA_DEVICE static optim::Run<T, kCount> read(const T* from, int count) {
    assume_global(from);
    return run_of(Regular ? load<kCount>(from) : load_some<kCount>(from, count));
  }

  template <class T>
  OTTAVA_DEVICE static void write(T* to, const optim::Run<T, kCount>& run, int count) {
    assume_global(to);
    if constexpr (Regular) return store_together(to, packed(run));
    store_some(to, packed(run), count);
  }

  template <class T>
  OTTAVA_DEVICE static optim::Run<T, kCount> read_padded(const T* from, int count) {
    assume_global(from);
    return run_of(count > 0 ? load<kCount>(from) : Vec<T, kCount>{});
  }

  template <class T>
  OTTAVA_DEVICE static void write_padded(T* to, const optim::Run<T, kCount>& run, int count) {
    assume_global(to);
    if constexpr (Regular) return store_together(to, packed(run));
    if (count > 0) store(to, packed(run));
  }

  /// Loads behind a branch on the dtype cannot start early, but this can, and takes no registers.
  OTTAVA_DEVICE static void prefetch(const void* address) { cuda::prefetch(address); }

  OTTAVA_DEVICE static uint32_t block_max(uint32_t bits) { return warp_max<kThreads>(bits); }
  OTTAVA_DEVICE static uint32_t block_min(uint32_t bits) { return ~block_max(~bits); }
  OTTAVA_DEVICE static bool leads_block() { return threadIdx.x % kThreads == 0; }

 private:
  template <class T>
  OTTAVA_DEVICE static optim::Run<T, kCount> run_of(const Vec<T, kCount>& vec) {
    optim::Run<T, kCount> run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) run[i] = from_raw_bits<T>(vec.raw(i));
    return run;
  }

  template <class T>
  OTTAVA_DEVICE static Vec<T, kCount> packed(const optim::Run<T, kCount>& run) {
    Vec<T, kCount> vec{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // One permutation puts an element in its place, where a mask, a shift and an or are three.
      constexpr int kPerWord = Vec<T, kCount>::kPerWord;
      constexpr uint32_t kElement = (1U << (4 * sizeof(T))) - 1;
      const int shift = i % kPerWord * 4 * static_cast<int>(sizeof(T));
      const uint32_t selector = (0x3210U & ~(kElement << shift)) | (0x7654U & kElement) << shift;
      uint32_t& word = vec.words[i / kPerWord];
      word = shift == 0 ? raw_bits(run[i]) : __byte_perm(word, raw_bits(run[i]), selector);
    }
    return vec;
  }
};

}  // namespace ottava::cuda
