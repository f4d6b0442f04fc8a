// Cutting a matrix into tiles that stay in cache, and walking the blocks that a tile meets.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/common/isa.h"
#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava::cpu {

/// A thread is not worth waking for fewer elements.
inline constexpr int64_t kGrainElements = int64_t{1} << 15;

inline constexpr int64_t kMaxTileCols = 2048;

struct Tile {
  int64_t row;
  int64_t col;
  int64_t rows;
  int64_t cols;
};

/// How a thread goes through its share of the tiles.
enum class Order : uint8_t { kForwards, kBackwards };

/// Calls `body(tile)` in parallel, compiled for the active instruction set.
template <Order Direction = Order::kForwards, class Body>
void for_each_tile(const Context& context, int64_t rows, int64_t cols, Block shape,
                   const Body& body) {
  const int64_t across = ceil_div(cols, shape.cols);
  const int64_t elements = smaller(rows, shape.rows) * smaller(cols, shape.cols);
  const auto run = [&](int64_t begin, int64_t end) {
    vectorised([&] {
      for (int64_t step = begin; step < end; ++step) {
        const int64_t index = Direction == Order::kForwards ? step : begin + end - 1 - step;
        const int64_t row = index / across * shape.rows;
        const int64_t col = index % across * shape.cols;
        body(Tile{row, col, smaller(shape.rows, rows - row), smaller(shape.cols, cols - col)});
      }
    });
  };
  context.parallel_for(ceil_div(rows, shape.rows) * across, ceil_div(kGrainElements, elements),
                       std::cref(run));
}

/// Calls `body(block, offset, length)` for each block of one `extent` that meets the `size`
/// positions from `start`. The offset counts from `start`.
template <class Body>
void for_each_run(int64_t extent, int64_t start, int64_t size, const Body& body) {
  int64_t block = Block::index(extent, start);
  int64_t length = extent == Block::kWhole ? size : extent - (start - block * extent);
  for (int64_t offset = 0; offset < size; offset += length, length = extent, ++block) {
    body(block, offset, smaller(length, size - offset));
  }
}

/// Room for a value per column of a tile, and for the fixed-size writes that spread them.
using ColumnValues = std::array<float, kMaxTileCols + 32>;

/// Repeats the value of each block that the tile meets over that block's columns.
OTTAVA_INLINE const float* spread_over_columns(const float* by_block, int64_t extent,
                                               const Tile& tile, ColumnValues& room) {
  if (extent == 1) return by_block;
  for_each_run(extent, tile.col, tile.cols, [&](int64_t, int64_t offset, int64_t length) {
    const float value = *by_block++;
    for (int64_t done = 0; done < length; done += 32) std::fill_n(&room[offset + done], 32, value);
  });
  return room.data();
}

/// Asks for a row that is needed soon; hardware prefetchers lose track of short, strided ones.
/// A caller that does nothing else must be OTTAVA_INLINE too, or GCC drops it as having no effect.
OTTAVA_INLINE void prefetch(const void* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + offset, 0, 2);
  }
}

/// Raises an amax that other threads share.
OTTAVA_INLINE void raise_amax(float& amax, uint32_t magnitude) {
  const std::atomic_ref<float> shared(amax);
  float seen = shared.load(std::memory_order_relaxed);
  while (bits_of(seen) < magnitude &&
         !shared.compare_exchange_weak(seen, float_of(magnitude), std::memory_order_relaxed)) {
  }
}

}  // namespace ottava::cpu
