// How a matrix is quantised, and a view of the result.
#pragma once

#include "ottava/dither.h"
#include "ottava/format.h"
#include "ottava/matrix.h"
#include "ottava/scale.h"

namespace ottava {

/// The elements that share a scale. Edge blocks may be partial.
struct Block {
  static constexpr int64_t kWhole = -1;

  int64_t rows = kWhole;
  int64_t cols = kWhole;

  bool operator==(const Block&) const = default;

  [[nodiscard]] OTTAVA_INLINE Block t() const { return {cols, rows}; }
  [[nodiscard]] OTTAVA_INLINE bool is_whole() const { return rows == kWhole && cols == kWhole; }

  /// How many blocks of one `extent` cover `size` elements, and which of them holds `position`.
  OTTAVA_INLINE static int64_t count(int64_t extent, int64_t size) {
    return extent == kWhole ? 1 : ceil_div(size, extent);
  }
  OTTAVA_INLINE static int64_t index(int64_t extent, int64_t position) {
    return extent == kWhole ? 0 : position / extent;
  }
};

/// A layer's operands. A delayed recipe's state is an fp32 matrix with one History row for each.
enum Role : int { kInput, kWeight, kGradOutput, kRoleCount };

/// One tensor's part of a recipe.
struct CastSpec {
  Format format = Format::kE4M3;
  Block block;
  Scaling scaling{ScaleRule::kAmax, E4M3::kValueTarget};
  Dither dither;  ///< off, except for a weight

  /// For the transposed matrix, with the same block shape.
  [[nodiscard]] CastSpec of_transpose() const { return {format, block, scaling, dither.t()}; }

  /// bf16 values move by whole steps of their own grid, which no narrow dither improves.
  [[nodiscard]] CastSpec for_input(DType dtype) const {
    const bool needed = dtype != DType::kBF16 || dither.narrowing == Dither::kWide;
    return {format, block, scaling, needed ? dither : Dither{}};
  }

  /// MX blocks (32 or 32x32 elements under a power of two) store a scale in one byte.
  [[nodiscard]] DType scale_dtype() const {
    const bool mx = block == Block{1, 32} || block == Block{32, 1} || block == Block{32, 32};
    return mx && scaling.gives_powers_of_two() ? DType::kE8M0 : DType::kF32;
  }
};

/// Tensor cores take operands whose sides are multiples of this.
inline constexpr int64_t kPadding = 16;

/// Owns nothing. A default Quantized stands for an absent argument.
struct Quantized {
  Matrix codes;   ///< kByte
  Matrix scales;  ///< kF32 or kE8M0: one per block of the stored extent
  Format format = Format::kE4M3;
  Block block;
  bool power_of_two_scales = false;
  /// Whether both sides of `codes` continue, as zeros, to multiples of kPadding.
  bool padded = false;

  OTTAVA_INLINE explicit operator bool() const { return codes.data != nullptr; }

  [[nodiscard]] OTTAVA_INLINE int64_t stored_rows() const {
    return padded ? round_up(codes.rows, kPadding) : codes.rows;
  }
  [[nodiscard]] OTTAVA_INLINE int64_t stored_cols() const {
    return padded ? round_up(codes.cols, kPadding) : codes.cols;
  }
  [[nodiscard]] OTTAVA_INLINE Quantized t() const {
    return {codes.t(), scales.t(), format, block.t(), power_of_two_scales, padded};
  }
};

/// An operand is one 16-byte aligned buffer that a GEMM reads as it is. Padded, row-major codes
/// come first, then the scales in the order that cuBLASLt wants: column-major for blocks of one
/// row, else row-major.
struct OperandLayout {
  int64_t padding = kPadding;      ///< both sides of the codes are multiples of this
  Block block;                     ///< each has one scale, also where it covers only padding
  int64_t scale_row_multiple = 1;  ///< each row of scales is padded to a multiple of this many
  DType scale_dtype = DType::kF32;
};

OperandLayout operand_layout(const CastSpec& spec);
int64_t operand_bytes(int64_t rows, int64_t cols, const CastSpec& spec);
Quantized operand_view(void* buffer, int64_t rows, int64_t cols, const CastSpec& spec);

}  // namespace ottava
