// The product of two matrices, each in FP8 or in high precision.
#pragma once

#include <optional>

#include "ottava/context.h"
#include "ottava/jobs.h"

namespace ottava {

/// A view of either kind of matrix.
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

/// A layer's products: X W^T, dY W and dY^T X.
enum class Product : uint8_t { kOutput, kGradInput, kGradWeight };

struct ProductOptions {
  Matrix bias;              ///< one row, added to every row
  bool accumulate = false;  ///< add to `out`; not with a bias
  bool fast = false;        ///< allow fast accumulation, which keeps about 14 bits
  /// High-precision operands are rounded to this dtype, as under autocast.
  DType precision = DType::kF32;
  std::optional<Product> product;  ///< names it to an Observer
  size_t layer = 0;                ///< and which of several layers it belongs to
  bool is_group = false;           ///< and that it is one part of a grouped product
};

/// out[M, N] = a[M, K] * b[N, K]^T, summed in fp32; `out` is row-major. FP8 operands with no
/// tensor-core mode on this device are decoded, exactly, and multiplied in bf16 or fp32.
void matmul(const Context& context, const Operand& a, const Operand& b, const Matrix& out,
            const ProductOptions& options = {});

Capabilities capabilities(const Context& context);

/// Whether FP8 tensor cores multiply operands of these formats and blocks.
bool has_native_product(const Capabilities& device, Format a_format, Block a_block, Format b_format,
                        Block b_block);

}  // namespace ottava
