// Casting a matrix to FP8, and decoding it again.
#pragma once

#include <optional>

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava {

struct CastOptions {
  /// fp32, one element per block of `out` and of `out_t`: the scales for ScaleRule::kGiven, and
  /// for other rules an amax that is already known, which saves a read of the input.
  Matrix basis;
  Matrix basis_t;
  /// For ScaleRule::kDelayed, a History's state. The input's own amax serves without one, and
  /// where the history does not fit the input, which is then read twice.
  const float* history = nullptr;
  float* amax = nullptr;          ///< receives the input's amax
  bool accumulate_amax = false;   ///< keep what `amax` holds if that is larger
  Matrix column_sums;             ///< receives the sum of the input's rows
  const int32_t* skip = nullptr;  ///< a device flag: when it is set, the results are left alone
  std::optional<Role> role;       ///< names the input to an Observer
  size_t layer = 0;               ///< tells an Observer which layer casts it
};

/// Quantises `input` into `out`, and its transpose, with the same block shape, into `out_t`. These
/// are its two orientations, and either may be absent. Their codes have contiguous rows.
void cast(const Context& context, const Matrix& input, const CastSpec& spec, const Quantized& out,
          const Quantized& out_t = {}, const CastOptions& options = {});

/// Writes the largest magnitude of each block of `input`; NaN and infinity are the largest.
void amax(const Context& context, const Matrix& input, Block block, const Matrix& out);

/// Writes value(code) * scale. `out` is laid out like the codes, or row-major.
void dequantize(const Context& context, const Quantized& input, const Matrix& out);

/// Copies codes and scales unchanged to other strides, such as the operand layout's.
void copy_quantized(const Context& context, const Quantized& from, const Quantized& to);

/// `matrix` itself if its rows are contiguous, else a copy whose rows are.
ScratchMatrix with_contiguous_rows(const Context& context, const Matrix& matrix);

/// An uninitialised matrix in the operand layout, in scratch memory.
struct ScratchOperand : Quantized {
  ScratchOperand() = default;
  ScratchOperand(const Context& context, int64_t rows, int64_t cols, const CastSpec& spec)
      : buffer(context.allocate(operand_bytes(rows, cols, spec))) {
    Quantized::operator=(operand_view(buffer.get(), rows, cols, spec));
  }

  Buffer buffer;
};

}  // namespace ottava
