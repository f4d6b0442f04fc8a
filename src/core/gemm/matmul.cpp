// How a GEMM reaches a device: on FP8 tensor cores, or decoded.
#include "ottava/matmul.h"

#include "ottava/backend/capabilities.h"
#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"
#include "ottava/observer.h"

namespace ottava {
namespace {

bool same_strides(const Matrix& a, const Matrix& b) {
  return (a.rows == 1 || a.row_stride == b.row_stride) &&
         (a.cols == 1 || a.col_stride == b.col_stride);
}

bool is_aligned(const Matrix& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % kPadding == 0;
}

// The operand as tensor cores read it. Copies only what is not laid out so already.
ScratchOperand for_tensor_cores(const Context& context, const Quantized& matrix) {
  const Matrix& codes = matrix.codes;
  const CastSpec spec{matrix.format, matrix.block};
  ScratchOperand result;
  Quantized& view = result;
  view = matrix;
  if (matrix.padded && codes.col_stride == 1 && codes.row_stride == matrix.stored_cols()) {
    if (same_strides(matrix.scales,
                     operand_view(codes.data, codes.rows, codes.cols, spec).scales)) {
      return result;
    }
  }
  const bool codes_fit = codes.rows % kPadding == 0 && codes.cols % kPadding == 0 &&
                         codes.col_stride == 1 && codes.row_stride >= codes.cols &&
                         codes.row_stride % kPadding == 0 && is_aligned(codes);
  if (!codes_fit) {
    result = {context, codes.rows, codes.cols, spec};
    copy_quantized(context, matrix, result);
    return result;
  }
  view = operand_view(codes.data, codes.rows, codes.cols, spec);
  view.codes = codes;
  if (matrix.scales.dtype == DType::kF32 && is_aligned(matrix.scales) &&
      matrix.block != Block{128, 128} && same_strides(view.scales, matrix.scales)) {
    view.scales.data = matrix.scales.data;
    return result;
  }
  result.buffer =
      context.allocate(operand_bytes(codes.rows, codes.cols, spec) - codes.rows * codes.cols);
  view.scales.data = result.buffer.get();
  copy_quantized(context, matrix, view);
  return result;
}

// The operand's scale, if it has just one. Its mantissa then multiplies the GEMM's result, and only
// its exponent is applied to the codes, which keeps them exact in bf16.
const float* lone_scale(const Operand& operand) {
  const Quantized& matrix = operand.fp8;
  const bool lone = operand.is_fp8 && matrix.block.is_whole() && matrix.scales.dtype == DType::kF32;
  return lone ? matrix.scales.at<float>(0, 0) : nullptr;
}

bool is_exact_in_bf16(const Operand& operand, DType precision) {
  if (!operand.is_fp8) return precision == DType::kBF16 || operand.dense.dtype == DType::kBF16;
  return operand.fp8.power_of_two_scales || lone_scale(operand) != nullptr;
}

DType gemm_dtype(const Capabilities& device, const Operand& a, const Operand& b, DType out,
                 DType precision) {
  const auto can_write = [&](DType dtype) {
    return out == dtype || (out == DType::kF32 && device.fp32_output);
  };
  if (device.bf16_gemm && is_exact_in_bf16(a, precision) && is_exact_in_bf16(b, precision) &&
      (can_write(DType::kBF16) || device.fp32_output)) {
    return DType::kBF16;
  }
  const bool half = !a.is_fp8 && !b.is_fp8 && precision == DType::kF16 && device.fp32_output;
  return half && can_write(DType::kF16) ? DType::kF16 : DType::kF32;
}

bool is_plain(const Matrix& matrix) {
  return matrix.col_stride == 1 && matrix.row_stride >= matrix.cols;
}

// The operand in `dtype`, row-major or column-major as its source is.
ScratchMatrix to_dense(const Context& context, const Operand& operand, DType dtype) {
  const Matrix& source = operand.is_fp8 ? operand.fp8.codes : operand.dense;
  ScratchMatrix result;
  Matrix& view = result;
  if (!is_plain(source) && is_plain(source.t())) {
    result = to_dense(context, operand.t(), dtype);
    view = view.t();
  } else if (operand.is_fp8) {
    result = {context, dtype, source.rows, source.cols};
    const ScratchMatrix codes = with_contiguous_rows(context, source);
    DecodeJob job{operand.fp8, result, lone_scale(operand) != nullptr};
    job.input.codes = codes;
    context.run(job);
  } else if (source.dtype == dtype && is_plain(source)) {
    view = source;
  } else {
    result = {context, dtype, source.rows, source.cols};
    context.run(CopyJob{source, result});
  }
  return result;
}

void decoded_gemm(const Context& context, const Capabilities& device, const Operand& a,
                  const Operand& b, const Matrix& out, const GemmOptions& options) {
  const DType dtype = gemm_dtype(device, a, b, out.dtype, options.precision);
  const ScratchMatrix dense_a = to_dense(context, a, dtype);
  const bool in_gemm =
      device.decodes_in_gemm && dtype == DType::kBF16 && b.is_fp8 && is_plain(b.fp8.codes);
  const ScratchMatrix dense_b = in_gemm ? ScratchMatrix{} : to_dense(context, b, dtype);
  DenseGemmJob job{dense_a, dense_b, out, options.epilogue, lone_scale(a), lone_scale(b)};
  if (in_gemm) {
    job.b = Matrix::dense(nullptr, dtype, b.rows(), b.cols());
    job.b_codes = b.fp8;
  }
  if (out.dtype == dtype || out.dtype == DType::kF32) return context.run(job);

  const ScratchMatrix wide(context, DType::kF32, out.rows, out.cols);
  job.out = wide;
  job.epilogue.accumulate = false;
  context.run(job);
  context.run(CopyJob{wide, out, options.epilogue.accumulate});
}

void multiply(const Context& context, const Operand& a, const Operand& b, const Matrix& out,
              const GemmOptions& options) {
  const Capabilities device = capabilities(context);
  if (!a.is_fp8 || !b.is_fp8 ||
      !has_native_gemm(device.gemm_modes, a.fp8.format, a.fp8.block, b.fp8.format, b.fp8.block)) {
    return decoded_gemm(context, device, a, b, out, options);
  }
  const ScratchOperand native_a = for_tensor_cores(context, a.fp8);
  const ScratchOperand native_b = for_tensor_cores(context, b.fp8);
  context.run(ScaledGemmJob{native_a, native_b, out, options.epilogue, options.fast});
}

}  // namespace

void matmul(const Context& context, const Operand& a, const Operand& b, const Matrix& out,
            const GemmOptions& options) {
  require(a.cols() == b.cols(), "cannot multiply (", a.rows(), ", ", a.cols(), ") by (", b.cols(),
          ", ", b.rows(), ")");
  require(out.rows == a.rows() && out.cols == b.rows() && out.has_contiguous_rows(),
          "a GEMM's result must be a row-major (", a.rows(), ", ", b.rows(), ") matrix");
  Matrix bias = options.epilogue.bias;
  require(!bias || (bias.rows == 1 && bias.cols == out.cols), "the bias must have ", out.cols,
          " elements, not ", bias.rows * bias.cols);
  require(!bias || !options.epilogue.accumulate, "a GEMM takes a bias or accumulates, not both");
  if (!out) return;
  if (a.cols() == 0) {
    bias.rows = out.rows;
    bias.row_stride = 0;
    if (!options.epilogue.accumulate) context.run(CopyJob{bias, out});
    return;
  }

  const auto work = [&] { multiply(context, a, b, out, options); };
  if (context.observer == nullptr) return work();
  context.observer->matmul(context, {a, b, out, options}, work);
}

}  // namespace ottava
