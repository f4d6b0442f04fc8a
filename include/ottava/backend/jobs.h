// The contract between the core and a back end: one plain value, a job, for each operation. This
// header has the jobs of casts and GEMMs, and the others in this folder follow the same rules.
//
// The core checks and plans; a kernel may rely on all that is stated here. Pointers are the
// device's and are aligned only to their element. No kernel waits for the device. Amaxes, codes
// and scales are the same on every device, bit for bit, and sums have a fixed order.
#pragma once

#include <span>

#include "ottava/history.h"
#include "ottava/matmul.h"
#include "ottava/quantized.h"

namespace ottava {

/// The one job that waits for the device: `to` is filled when it returns.
struct DownloadJob {
  static constexpr const char* kName = "download";
  const void* from;  ///< on the device
  void* to;          ///< on the host
  int64_t bytes;     ///< not zero
};

struct AmaxTarget {
  Matrix amax;  ///< fp32, any strides, one element per block; may be absent
  Block block;
};

/// The largest magnitude (see magnitude_bits) of each block, for two block shapes in one read.
struct AmaxJob {
  static constexpr const char* kName = "amax";
  Matrix input;  ///< fp32, bf16 or fp16; not empty; contiguous rows
  AmaxTarget first;
  AmaxTarget second;
  bool accumulate = false;        ///< keep what the targets hold where it is larger
  const int32_t* skip = nullptr;  ///< if *skip != 0, the targets may be left undefined
};

/// A cast measures blocks itself if they are 1xB, Bx1 or BxB, for a B of 32 or 128.
inline bool fits_in_tile(Block block) {
  const int64_t side = larger(block.rows, block.cols);
  const int64_t other = smaller(block.rows, block.cols);
  return (side == 32 || side == 128) && (other == 1 || other == side);
}

/// A result of a cast. Whatever its strides, it has the shape of the input.
struct CastTarget {
  Quantized out;  ///< may be absent; all its stored codes and their blocks' scales are written
  /// fp32, any strides: what Scaling::scale takes for each block of the input. Absent only for
  /// ScaleRule::kStatic, and for an amax of blocks that fit in a tile.
  Matrix basis;

  /// Blocks that lie in the padding have no basis of their own.
  [[nodiscard]] OTTAVA_INLINE float basis_at(int64_t row, int64_t col) const {
    return row < basis.rows && col < basis.cols ? *basis.at<float>(row, col) : 1.0F;
  }
};

/// Reads a matrix once and writes up to two orientations, its amax and its column sums.
/// If both targets are present, they have one format, both or neither is padded, both or neither
/// has a basis, and one's block is the other's transposed.
struct CastJob {
  static constexpr const char* kName = "cast";
  Matrix input;  ///< fp32, bf16 or fp16; not empty; contiguous rows
  Scaling scaling;
  Dither dither;
  CastTarget row_major;           ///< codes with contiguous rows
  CastTarget column_major;        ///< codes with contiguous columns
  bool same_codes = false;        ///< both are present, with equal blocks and bases
  float* amax = nullptr;          ///< raised to the input's amax
  Matrix column_sums;             ///< one row of fp32, bf16 or fp16, summed in fp32; may be absent
  const int32_t* skip = nullptr;  ///< if *skip != 0, nothing is written; never with column sums
};

/// out = rescale(value(code), scale), rounded once.
struct DecodeJob {
  static constexpr const char* kName = "decode";
  Quantized input;             ///< not empty; codes with contiguous rows; any block shape
  Matrix out;                  ///< fp32, bf16 or fp16; contiguous rows
  bool exponent_only = false;  ///< multiply by exponent_part(scale) alone
};

/// Copies between any strides, zero among the source's. Bytes go to bytes; floating dtypes
/// convert. The part of `to` beyond `from`, which may be absent, is filled with zero bits.
struct CopyJob {
  static constexpr const char* kName = "copy";
  Matrix from;
  Matrix to;                ///< not empty
  bool accumulate = false;  ///< add in fp32 instead; then both have one shape and floating dtypes
};

/// out = a * b^T * mantissa_part(*scale_a) * mantissa_part(*scale_b) + bias, summed in fp32.
struct DenseGemmJob {
  static constexpr const char* kName = "dense product";
  Matrix a;    ///< not empty; row-major or column-major, without overlap
  Matrix b;    ///< likewise, and of a's dtype
  Matrix out;  ///< row-major; of a's dtype, or fp32 with Capabilities::fp32_output
  Epilogue epilogue;
  const float* scale_a = nullptr;  ///< null stands for one
  const float* scale_b = nullptr;
  /// Only for bf16 and with Capabilities::decodes_in_gemm: `b` has no data, and stands for
  /// these, decoded, with `exponent_only` if there is a `scale_b`. Their rows are contiguous.
  Quantized b_codes;
};

/// out = a * b^T + bias on FP8 tensor cores, in one of the device's GemmModes.
/// Operands are not empty. Their codes and their fp32 scales are each laid out and aligned as
/// operand_view lays them out, except that rows of codes may be any multiple of 16 apart.
struct ScaledGemmJob {
  static constexpr const char* kName = "scaled product";
  Quantized a;
  Quantized b;
  Matrix out;  ///< fp32, bf16 or fp16; row-major; any shape, row stride and alignment
  Epilogue epilogue;
  bool fast = false;  ///< fast accumulation may be used where the scale mode has it
};

/// A tensor that was cast under its history's scale before its amax was known.
struct DelayedCast {
  const float* history = nullptr;  ///< a History's state; null for an absent cast
  float* basis = nullptr;          ///< holds the amax that the cast measured
  float* amax = nullptr;           ///< may be null; see CastOptions
  bool accumulate_amax = false;
};

/// Checks whether each history fitted its tensor, and leaves in each `basis` what its scale must
/// come from. One kernel makes up to three results, so the job takes as many.
struct VerifyScalesJob {
  static constexpr const char* kName = "verify delayed scales";
  DelayedCast casts[3];
  int32_t* all_fit = nullptr;     ///< receives the `skip` of the second cast; may be null
  const int32_t* skip = nullptr;  ///< the first cast's, which the second inherits
};

/// Ends a step of delayed scaling for each history, in one launch.
struct AdvanceJob {
  static constexpr const char* kName = "advance histories";
  std::span<const History> histories;  ///< the list is on the host
};

}  // namespace ottava
