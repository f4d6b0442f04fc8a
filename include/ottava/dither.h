// Each element of a weight is rounded at a threshold of its own, fixed by its position.
//
// Rounding to nearest passes small updates on at the right rate only if weights lie evenly between
// the codes. One bf16 value in 16 lies on a tie, where the smallest step flips it by a whole code,
// and a weight that was once FP8 lies on a code, where no small step flips it. Thresholds spread
// over the spacing of the weights' own grid make the mean code follow the mean value.
#pragma once

#include "ottava/matrix.h"

namespace ottava {

struct Dither {
  /// The thresholds span 2^-narrowing of the gap between two codes, around its middle.
  enum Narrowing : uint8_t {
    kWide = 0,    ///< for any grid; doubles the variance of the rounding error
    kNarrow = 2,  ///< for bf16's grid, or a finer one, under any scale; adds 6% to it
    kOff = 32,
  };

  /// The thresholds of one row.
  struct Line {
    uint32_t quadratic;
    uint32_t linear;
    uint32_t first;
    uint32_t narrowing;

    /// What is added to an element before it is rounded down, in 2^-32 of a gap.
    [[nodiscard]] OTTAVA_INLINE uint32_t lift(uint32_t col) const {
      const uint32_t x = first + 2 * col;
      return ((x * (x * quadratic + linear)) >> narrowing) + (kHalf - (kHalf >> narrowing));
    }
  };

  Narrowing narrowing = kOff;
  uint32_t first_row = 0;  ///< where this matrix starts in the whole weight, modulo 2^32
  uint32_t first_col = 0;

  OTTAVA_INLINE explicit operator bool() const { return narrowing != kOff; }

  [[nodiscard]] OTTAVA_INLINE Dither t() const { return {narrowing, first_col, first_row}; }

  /// For the part of the matrix that starts at this element.
  [[nodiscard]] Dither from(int64_t row, int64_t col) const {
    return {narrowing, first_row + static_cast<uint32_t>(row),
            first_col + static_cast<uint32_t>(col)};
  }

  /// The hash is a quadratic in the product of row and column, so a transpose rounds alike.
  [[nodiscard]] OTTAVA_INLINE Line line(uint32_t row) const {
    const uint32_t y = kOffset + 2 * (first_row + row);
    return {y * y * 0x85EBCA6AU, y * 0x9E3779B9U, kOffset + 2 * first_col, narrowing};
  }

 private:
  static constexpr uint32_t kHalf = 0x80000000U;
  static constexpr uint32_t kOffset = 0x2545F491U;  // odd, so that no multiplication loses bits
};

/// Whether a sample of a weight, on the host, lies on or near a grid as coarse as FP8's.
/// Such a weight needs Dither::kWide.
bool is_coarse(const Matrix& sample);

}  // namespace ottava
