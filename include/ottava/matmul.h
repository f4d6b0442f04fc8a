// The GEMM: a matrix multiplication whose operands are each in FP8 or in high precision.
#pragma once

#include <functional>
#include <optional>

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava {

/// A matrix as a GEMM takes it: a view of FP8 codes and scales, or of high-precision values.
struct Operand {
  Operand() = default;
  Operand(const Matrix& matrix) : dense(matrix) {}  // NOLINT(google-explicit-constructor)
  Operand(const Quantized& matrix)                  // NOLINT(google-explicit-constructor)
      : fp8(matrix), is_fp8(true) {}

  [[nodiscard]] int64_t rows() const { return is_fp8 ? fp8.codes.rows : dense.rows; }
  [[nodiscard]] int64_t cols() const { return is_fp8 ? fp8.codes.cols : dense.cols; }
  [[nodiscard]] Operand t() const { return is_fp8 ? Operand(fp8.t()) : Operand(dense.t()); }

  Matrix dense;
  Quantized fp8;
  bool is_fp8 = false;
};

/// A layer's GEMMs: fprop is Y = X W^T, dgrad is dX = dY W, and wgrad is dW = dY^T X.
enum class GemmRole : uint8_t { kFprop, kDgrad, kWgrad };

/// What a GEMM does with its sums as it stores them. It adds a bias or accumulates, not both.
struct Epilogue {
  Matrix bias;              ///< one row of any floating dtype, added to every row; may be absent
  bool accumulate = false;  ///< add to what `out` holds
};

struct GemmOptions {
  Epilogue epilogue;
  bool fast = false;  ///< allow fast accumulation, which keeps about 14 bits
  /// High-precision operands are rounded to this dtype, as under autocast.
  DType precision = DType::kF32;

  // The rest only describes the call to an Observer.
  std::optional<GemmRole> role;
  size_t layer = 0;       ///< which of several layers that run together makes the call
  bool is_group = false;  ///< whether it is one group of a grouped GEMM
};

/// out[M, N] = a[M, K] * b[N, K]^T, summed in fp32; `out` is row-major. FP8 operands with no
/// tensor-core mode on this device are decoded, exactly, and multiplied in bf16 or fp32.
void matmul(const Context& context, const Operand& a, const Operand& b, const Matrix& out,
            const GemmOptions& options = {});

/// Stands in for `matmul` in a layer that needs the same casts but another GEMM; see grouped.h.
using GemmFunction = std::function<void(const Operand& a, const Operand& b, const Matrix& out,
                                        const GemmOptions& options)>;

}  // namespace ottava
