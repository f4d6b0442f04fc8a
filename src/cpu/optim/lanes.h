// The optimizer's runs on the CPU (see kernels/optim/run.h), and their division among threads.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/optim/run.h"
#include "ottava/context.h"

namespace ottava::cpu {

inline constexpr size_t kCacheLine = 64;

/// One run is whole blocks, and the compiler turns loops over it into vector instructions.
template <int Count>
struct Lanes {
  static constexpr int kCount = Count;
  static constexpr bool kAlwaysFull = false;

  template <class T>
  OTTAVA_INLINE static optim::Run<T, Count> read(const T* from, int count) {
    optim::Run<T, Count> run;
    if (count == Count) {
      std::memcpy(run.values, from, sizeof(run.values));
      // The next run arrives while this one is worked on.
      const auto* next = reinterpret_cast<const std::byte*>(from + Count);
      for (size_t at = 0; at < sizeof(run.values); at += kCacheLine) __builtin_prefetch(next + at);
    } else {
      run = {};
      std::copy_n(from, count, run.values);
    }
    return run;
  }

  template <class T>
  OTTAVA_INLINE static void write(T* to, const optim::Run<T, Count>& run, int count) {
    if (count == Count) {
      std::memcpy(to, run.values, sizeof(run.values));
    } else {
      std::copy_n(run.values, count, to);
    }
  }

  template <class T>
  OTTAVA_INLINE static optim::Run<T, Count> read_padded(const T* from, int count) {
    return read(from, count);
  }

  template <class T>
  OTTAVA_INLINE static void write_padded(T* to, const optim::Run<T, Count>& run, int count) {
    write(to, run, count);
  }

  OTTAVA_INLINE static void prefetch(const void* /*address*/) {}
  OTTAVA_INLINE static uint32_t block_max(uint32_t bits) { return bits; }
  OTTAVA_INLINE static uint32_t block_min(uint32_t bits) { return bits; }
  OTTAVA_INLINE static bool leads_block() { return true; }
};

/// Threads take whole multiples of this many elements, which no block straddles.
inline constexpr int64_t kShareUnit = 128;
inline constexpr int64_t kSmallestShare = 32768;

/// Calls `body(tensor, begin, end)` on ranges that cover `tensors` tensors of `size(tensor)`
/// elements each. Threads get equal shares of the elements, however the sizes differ.
template <int64_t Unit = kShareUnit, class Size, class Body>
void for_each_share(const Context& context, size_t tensors, const Size& size, const Body& body) {
  std::vector<int64_t> starts(tensors + 1, 0);
  for (size_t i = 0; i < tensors; ++i) starts[i + 1] = starts[i] + ceil_div(size(i), Unit);
  context.parallel_for(starts.back(), kSmallestShare / Unit, [&](int64_t begin, int64_t end) {
    size_t i = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[i] < end; ++i) {
      body(i, larger<int64_t>(begin - starts[i], 0) * Unit,
           smaller((end - starts[i]) * Unit, size(i)));
    }
  });
}

/// The same for one tensor: `body(begin, end)`.
template <class Body>
void for_each_share(const Context& context, int64_t count, const Body& body) {
  for_each_share(
      context, 1, [&](size_t) { return count; },
      [&](size_t, int64_t begin, int64_t end) { body(begin, end); });
}

}  // namespace ottava::cpu
