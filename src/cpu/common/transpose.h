// Transposition in registers.
#pragma once

#include <array>
#include <cstring>

#include "ottava/bits.h"

namespace ottava::cpu {

/// Four rounds of interleaving rows i and i + 8 transpose 16 rows of 16 elements.
template <class T>
OTTAVA_INLINE void transpose_16x16(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  using Row __attribute__((vector_size(16 * sizeof(T)))) = T;
  Row rows[16];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector attribute
  Row next[16];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 16
  for (int64_t i = 0; i < 16; ++i) std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; ++i) {
      next[2 * i] = __builtin_shufflevector(rows[i], rows[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20,
                                            5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 8], 8, 24, 9, 25, 10, 26, 11, 27,
                                                12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < 16; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < 16; ++i) std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
}

/// to[col][row] = from[row][col]. Finishes a few rows of `to` before it starts others.
OTTAVA_INLINE void transpose_bytes(const uint8_t* from, int64_t from_stride, uint8_t* to,
                                   int64_t to_stride, int64_t rows, int64_t cols) {
  if (rows == 1 && to_stride == 1) {
    std::memcpy(to, from, cols);
    return;
  }
  const int64_t whole_rows = rows / 16 * 16;
  const int64_t whole_cols = cols / 16 * 16;
  for (int64_t col = 0; col < whole_cols; col += 16) {
    for (int64_t row = 0; row < whole_rows; row += 16) {
      transpose_16x16(from + row * from_stride + col, from_stride, to + col * to_stride + row,
                      to_stride);
    }
  }
  for (int64_t col = whole_rows == rows ? whole_cols : 0; col < cols; ++col) {
    for (int64_t row = col < whole_cols ? whole_rows : 0; row < rows; ++row) {
      to[col * to_stride + row] = from[row * from_stride + col];
    }
  }
}

}  // namespace ottava::cpu
