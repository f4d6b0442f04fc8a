// Stands in for cuBLASLt: refuses the calls that its manual refuses, and computes the others.
#include <cmath>
#include <vector>

#include "cuda/common/vec.h"
#include "cuda/gemm/call.h"
#include "ottava/format.h"

namespace ottava::cuda {
namespace {

void expect(bool condition, const char* rule) { require(condition, "cuBLASLt's manual: ", rule); }

bool is_fp8(const GemmMatrix& matrix) {
  return matrix.element == Element::kE4M3 || matrix.element == Element::kE5M2;
}

bool has_block_scales(const GemmMatrix& matrix) {
  return matrix.scale_mode == ScaleMode::kVector128 || matrix.scale_mode == ScaleMode::kBlock128;
}

DType dtype_of(const GemmMatrix& matrix) {
  if (is_fp8(matrix)) return DType::kByte;
  if (matrix.element == Element::kF32) return DType::kF32;
  return matrix.element == Element::kBF16 ? DType::kBF16 : DType::kF16;
}

// op(X).
Matrix view(const GemmMatrix& matrix, const void* data) {
  expect(matrix.rows > 0 && matrix.cols > 0 && matrix.leading >= matrix.rows, "leading dimensions");
  expect(matrix.alignment > 0 && is_aligned(data, matrix.alignment), "promised alignment");
  const Matrix stored{const_cast<void*>(data), dtype_of(matrix), matrix.rows, matrix.cols, 1,
                      matrix.leading};
  return matrix.transposed ? stored.t() : stored;
}

void check_fp8(const Gemm& gemm) {
  const auto& [a, b, d, bias_alignment, fast, device_scalars] = gemm.shape;
  const int capability = current_device().capability;
  expect(capability >= 89 && is_fp8(b), "FP8 needs two such operands and compute capability 8.9");
  expect(a.element == Element::kE4M3 || b.element == Element::kE4M3, "one operand is E4M3");
  expect(a.transposed && !b.transposed, "FP8 takes the TN format");
  for (const GemmMatrix& matrix : {a, b, d}) {
    const int64_t size = size_of(dtype_of(matrix));
    expect(
        matrix.alignment >= 16 && matrix.rows * size % 16 == 0 && matrix.leading * size % 16 == 0,
        "FP8 takes addresses and dimensions that support 16-byte alignment");
  }
  expect(gemm.bias == nullptr || d.element != Element::kF32, "beside fp32 the bias is bf16");
  expect(a.scale_mode != ScaleMode::kNone && is_aligned(gemm.a_scales, 16) &&
             is_aligned(gemm.b_scales, 16),
         "scales are aligned to 16 bytes");
  expect(a.scale_mode == ScaleMode::kScalar || capability == 90, "only Hopper has this scale mode");
  if (!has_block_scales(a)) return expect(a.scale_mode == b.scale_mode, "scale modes do not mix");
  expect(has_block_scales(b) &&
             (a.scale_mode == ScaleMode::kVector128 || b.scale_mode == ScaleMode::kVector128),
         "block scales are 1x128 on at least one side");
  expect(d.rows % 4 == 0 && d.cols % 4 == 0, "under block scales M and N are multiples of 4");
  expect(!fast, "block scales have no fast accumulation");
}

void check_dense(const GemmShape& shape) {
  expect(shape.a.element == shape.b.element &&
             (shape.d.element == shape.a.element || shape.d.element == Element::kF32),
         "this combination of types");
  expect(shape.a.scale_mode == ScaleMode::kNone && shape.b.scale_mode == ScaleMode::kNone &&
             !shape.fast_accumulation,
         "scales and fast accumulation are for FP8");
}

double scale_at(ScaleMode mode, const void* data, const Matrix& operand, int64_t outer, int64_t k) {
  const auto* scales = static_cast<const float*>(data);
  if (mode == ScaleMode::kScalar) return scales[0];
  if (mode == ScaleMode::kOuterVector) return scales[outer];
  if (mode == ScaleMode::kVector128) return scales[k / 128 * operand.rows + outer];
  return scales[outer / 128 * round_up(ceil_div(operand.cols, 128), 4) + k / 128];
}

// The scaled values of an operand whose rows run along K.
std::vector<double> values_of(const GemmMatrix& description, const Matrix& operand,
                              const void* scales) {
  std::vector<double> values;
  values.reserve(operand.rows * operand.cols);
  for (int64_t outer = 0; outer < operand.rows; ++outer) {
    for (int64_t k = 0; k < operand.cols; ++k) {
      if (!is_fp8(description)) {
        values.push_back(operand.load(outer, k));
        continue;
      }
      const uint8_t code = *operand.at<uint8_t>(outer, k);
      values.push_back(
          (description.element == Element::kE4M3 ? E4M3::decode(code) : E5M2::decode(code)) *
          scale_at(description.scale_mode, scales, operand, outer, k));
    }
  }
  return values;
}

}  // namespace

bool knows_scale_modes() { return true; }

void run_gemm(const Context& context, const Gemm& gemm) {
  expect(stream_of(context) == nullptr, "the model has one stream");
  const GemmShape& shape = gemm.shape;
  const Matrix a = view(shape.a, gemm.a);
  const Matrix b = view(shape.b, gemm.b);
  const Matrix d = view(shape.d, gemm.d);
  expect(!shape.d.transposed && a.rows == d.rows && b.cols == d.cols && a.cols == b.rows, "shapes");
  expect(gemm.bias == nullptr
             ? shape.bias_alignment == 0
             : shape.bias_alignment > 0 && is_aligned(gemm.bias, shape.bias_alignment),
         "the bias's alignment");
  is_fp8(shape.a) ? check_fp8(gemm) : check_dense(shape);

  const std::vector<double> left = values_of(shape.a, a, gemm.a_scales);
  const std::vector<double> right = values_of(shape.b, b.t(), gemm.b_scales);
  const Matrix bias = Matrix::dense(const_cast<void*>(gemm.bias), d.dtype, 1, d.rows);
  for (int64_t i = 0; i < d.rows; ++i) {
    for (int64_t j = 0; j < d.cols; ++j) {
      double sum = 0.0;
      for (int64_t k = 0; k < a.cols; ++k) sum += left[i * a.cols + k] * right[j * a.cols + k];
      sum *= *gemm.alpha;
      if (*gemm.beta != 0.0F) sum += *gemm.beta * d.load(i, j);
      if (bias) sum += bias.load(0, i);
      d.store(i, j, static_cast<float>(sum));
    }
  }
}

}  // namespace ottava::cuda
