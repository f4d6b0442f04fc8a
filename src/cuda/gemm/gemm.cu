// GEMMs as calls of cuBLASLt. A row-major out = a * b^T is the column-major D = b * a^T, so
// the job's b is the call's A. What a call cannot read or write in place goes through scratch.
#include "cuda/common/vec.h"
#include "cuda/gemm/call.h"
#include "ottava/backend/capabilities.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

constexpr float kZero = 0.0F;
constexpr float kOne = 1.0F;
constexpr int64_t kTensorCoreAlignment = 16;

uint32_t alignment_of(const void* address) {
  constexpr uintptr_t kMostThatMatters = 256;
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | kMostThatMatters;
  return static_cast<uint32_t>(bits & -bits);
}

Element element_of(DType dtype) {
  if (dtype == DType::kF32) return Element::kF32;
  return dtype == DType::kBF16 ? Element::kBF16 : Element::kF16;
}

// A matrix with contiguous rows, which cuBLASLt sees as its transpose.
GemmMatrix seen_transposed(const Matrix& matrix) {
  return {element_of(matrix.dtype), matrix.cols, matrix.rows,
          matrix.rows == 1 ? matrix.cols : matrix.row_stride, alignment_of(matrix.data)};
}

// A row-major or column-major matrix, as the op(X) that equals it.
GemmMatrix dense_operand(const Matrix& matrix) {
  const bool row_major =
      matrix.has_contiguous_rows() && (matrix.rows == 1 || matrix.row_stride >= matrix.cols);
  GemmMatrix operand = seen_transposed(row_major ? matrix : matrix.t());
  operand.transposed = row_major;
  return operand;
}

Element element_of(Format format) {
  if (format == Format::kE4M3) return Element::kE4M3;
  require(format == Format::kE5M2, "cuBLASLt multiplies only E4M3 and E5M2 codes");
  return Element::kE5M2;
}

// Each block in a device's GemmModes needs a line here.
ScaleMode scale_mode_of(Block block) {
  if (block == kTensorBlock) return ScaleMode::kScalar;
  if (block == kRowBlock) return ScaleMode::kOuterVector;
  if (block == Block{1, 128}) return ScaleMode::kVector128;
  require(block == Block{128, 128}, "cuBLASLt has no scale mode for these blocks");
  return ScaleMode::kBlock128;
}

GemmMatrix fp8_operand(const Quantized& matrix, int64_t rows, bool transposed) {
  return {.element = element_of(matrix.format),
          .rows = matrix.stored_cols(),
          .cols = rows,
          .leading = matrix.codes.row_stride,
          .alignment = alignment_of(matrix.codes.data),
          .transposed = transposed,
          .scale_mode = scale_mode_of(matrix.block)};
}

// Makes `out` the call's D. The bias goes to the epilogue if `fused`, and otherwise into `out`,
// for the GEMM to be added to. Returns memory that the call needs.
ScratchMatrix attach_output(const Context& context, const Matrix& out, Matrix bias, bool fused,
                            Gemm& gemm) {
  gemm.shape.d = seen_transposed(out);
  gemm.d = out.data;
  ScratchMatrix converted;
  if (!bias) return converted;
  if (!fused) {
    bias.rows = out.rows;
    bias.row_stride = 0;
    context.run(CopyJob{bias, out});
    gemm.beta = &kOne;
    return converted;
  }
  if (bias.dtype != out.dtype || bias.cols != out.cols ||
      !has_aligned_rows(bias, kTensorCoreAlignment)) {
    converted = {context, out.dtype, 1, out.cols};
    context.run(CopyJob{bias, converted});
    bias = converted;
  }
  gemm.bias = bias.data;
  gemm.shape.bias_alignment = alignment_of(bias.data);
  return converted;
}

void scaled_gemm(const Context& context, const ScaledGemmJob& job) {
  const Matrix& out = job.out;
  // Under block scales the number of rows is also the stride of the scales, so it must include the
  // padding. The other modes take any number of tokens.
  const bool blocks = job.a.block.cols != Block::kWhole;
  const int64_t rows = blocks ? job.a.stored_rows() : out.rows;
  const int64_t cols = job.b.stored_rows();
  Gemm gemm{.shape = {.a = fp8_operand(job.b, cols, true),
                      .b = fp8_operand(job.a, rows, false),
                      .fast_accumulation = job.fast && !blocks},
            .a = job.b.codes.data,
            .b = job.a.codes.data,
            .a_scales = job.b.scales.data,
            .b_scales = job.a.scales.data,
            .alpha = &kOne,
            .beta = job.epilogue.accumulate ? &kOne : &kZero};

  ScratchMatrix padded;
  if (rows != out.rows || cols != out.cols || !has_aligned_rows(out, kTensorCoreAlignment)) {
    padded = {context, out.dtype, rows, cols};
    if (job.epilogue.accumulate) context.run(CopyJob{out, padded});
  }
  // Beside an fp32 result the epilogue would take only a bf16 bias.
  const ScratchMatrix bias = attach_output(context, padded ? padded : out, job.epilogue.bias,
                                           out.dtype != DType::kF32, gemm);
  run_gemm(context, gemm);
  if (!padded) return;
  padded.rows = out.rows;
  padded.cols = out.cols;
  context.run(CopyJob{padded, out});
}

struct Scalars {
  alignas(16) float alpha;
  alignas(16) float beta;
};

__global__ void scalars_kernel(const float* scale_a, const float* scale_b, float beta,
                               Scalars* scalars) {
  const auto factor = [](const float* scale) {
    return scale == nullptr ? 1.0F : mantissa_part(*scale);
  };
  scalars->alpha = factor(scale_a) * factor(scale_b);
  scalars->beta = beta;
}

bool suits_tensor_cores(const Matrix& matrix) {
  const int64_t step = kTensorCoreAlignment / size_of(matrix.dtype);
  return matrix.cols % step == 0 && has_aligned_rows(matrix, kTensorCoreAlignment);
}

void dense_gemm(const Context& context, const DenseGemmJob& job) {
  Gemm gemm{.shape = {.a = dense_operand(job.b), .b = dense_operand(job.a.t())},
            .a = job.b.data,
            .b = job.a.data,
            .alpha = &kOne,
            .beta = job.epilogue.accumulate ? &kOne : &kZero};
  // Only the common case relies on there being a kernel with an epilogue.
  const bool fused = job.out.dtype == job.a.dtype && job.out.rows > 1 &&
                     suits_tensor_cores(job.a) && suits_tensor_cores(job.b) &&
                     suits_tensor_cores(job.out);
  const ScratchMatrix bias = attach_output(context, job.out, job.epilogue.bias, fused, gemm);

  Buffer buffer;
  if (job.scale_a != nullptr || job.scale_b != nullptr) {
    buffer = context.allocate(sizeof(Scalars));
    auto* scalars = static_cast<Scalars*>(buffer.get());
    launch(context, scalars_kernel, 1, 1, job.scale_a, job.scale_b, *gemm.beta, scalars);
    gemm.shape.device_scalars = true;
    gemm.alpha = &scalars->alpha;
    gemm.beta = &scalars->beta;
  }
  run_gemm(context, gemm);
}

const bool registered = register_kernel(DeviceType::kCuda, &scaled_gemm) &&
                        register_kernel(DeviceType::kCuda, &dense_gemm);

}  // namespace
}  // namespace ottava::cuda
