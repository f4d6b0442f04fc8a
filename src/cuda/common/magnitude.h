// Largest magnitudes, taken on an element type's own bits so that 16-bit types go two at a time.
#pragma once

#include "cuda/common/lines.h"

namespace ottava::cuda {

template <class T>
inline constexpr uint32_t kMagnitudeMask = sizeof(T) == 4 ? 0x7FFFFFFFU : 0x7FFF7FFFU;

/// The larger magnitude in each position of two words that have no signs.
template <class T>
OTTAVA_DEVICE uint32_t word_max(uint32_t a, uint32_t b) {
  return sizeof(T) == 4 ? larger(a, b) : __vmaxu2(a, b);
}

/// Folds a Vec into one word of magnitudes.
template <class T, int N>
OTTAVA_DEVICE uint32_t folded_magnitudes(const Vec<T, N>& vec) {
  uint32_t largest = vec.words[0] & kMagnitudeMask<T>;
#pragma unroll
  for (int i = 1; i < Vec<T, N>::kWords; ++i) {
    largest = word_max<T>(largest, vec.words[i] & kMagnitudeMask<T>);
  }
  return largest;
}

/// The largest magnitude in such a word, as magnitude_bits gives it.
template <class T>
OTTAVA_DEVICE uint32_t widened(uint32_t word) {
  if constexpr (sizeof(T) == 2) word = larger(word >> 16, word & 0xFFFFU);
  return magnitude_bits(to_float(from_raw_bits<T>(word)));
}

template <class T>
OTTAVA_DEVICE Vec<T, kPatchSide> column_maxima(const Patch<T>& patch) {
  Vec<T, kPatchSide> maxima{};
#pragma unroll
  for (const Vec<T, kPatchSide>& row : patch.rows) {
#pragma unroll
    for (int i = 0; i < Vec<T, kPatchSide>::kWords; ++i) {
      maxima.words[i] = word_max<T>(maxima.words[i], row.words[i] & kMagnitudeMask<T>);
    }
  }
  return maxima;
}

template <class T>
OTTAVA_DEVICE Vec<T, kPatchSide> row_maxima(const Patch<T>& patch) {
  Vec<T, kPatchSide> maxima;
#pragma unroll
  for (int i = 0; i < Vec<T, kPatchSide>::kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      maxima.words[i] = folded_magnitudes(patch.rows[i]);
    } else {
      const uint32_t even = folded_magnitudes(patch.rows[2 * i]);
      const uint32_t odd = folded_magnitudes(patch.rows[2 * i + 1]);
      maxima.words[i] = __vmaxu2(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
    }
  }
  return maxima;
}

/// Shared memory with the largest magnitude of each cell, along rows and along columns.
/// A barrier goes between `measure` and `of_block`.
template <class T>
struct TileMaxima {
  CellTable<T> tables[2];

  template <bool ByColumn>
  OTTAVA_DEVICE void measure(Vec<T, kPatchSide> of_lines) {
    constexpr int kLanes = kCellSize / kPatchSide;
    constexpr int kStride = ByColumn ? kLanesAcross : 1;
#pragma unroll
    for (uint32_t& word : of_lines.words) {
      word = warp_reduce<kLanes, kStride>(word,
                                          [](uint32_t a, uint32_t b) { return word_max<T>(a, b); });
    }
    if (lane_index() / kStride % kLanes == 0) store(tables[ByColumn].of_patch(ByColumn), of_lines);
  }

  /// The magnitude_bits of the `lines.height` lines around `line`, over `lines.span` cells.
  /// The lanes of a warp ask together, for 32 neighbouring lines.
  [[nodiscard]] OTTAVA_DEVICE uint32_t of_block(const Lines& lines, int first_cell,
                                                int line) const {
    const CellTable<T>& table = tables[lines.by_column ? 1 : 0];
    const bool all_lines = lines.height == kTileSide;
    uint32_t largest = 0;
#pragma unroll 1
    for (int at = all_lines ? lane_index() : line; at < (all_lines ? kTileSide : line + 1);
         at += kWarpSize) {
#pragma unroll
      for (int cell = 0; cell < kLineCells; ++cell) {
        if (cell >= lines.span) break;
        largest = larger(largest, raw_bits(table.cells[first_cell + cell][at]));
      }
    }
    return widened<T>(lines.height == 1 ? largest : warp_max(largest));
  }
};

}  // namespace ottava::cuda
