#include "harness/testing.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

namespace ottava::harness {
namespace {

uint32_t bits_at(const Matrix& matrix, int64_t row, int64_t col) {
  if (size_of(matrix.dtype) == 1) return *matrix.at<uint8_t>(row, col);
  if (size_of(matrix.dtype) == 2) return *matrix.at<uint16_t>(row, col);
  return *matrix.at<uint32_t>(row, col);
}

std::vector<double> values_of(const Matrix& matrix) {
  std::vector<double> values;
  values.reserve(matrix.rows * matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) values.push_back(matrix.load(row, col));
  }
  return values;
}

}  // namespace

TestContext::TestContext(DeviceType type, Gpu gpu) : type_(type) {
  if (type == DeviceType::kCuda) select_gpu(gpu);
}

Buffer TestContext::allocate(int64_t bytes) const {
  Buffer buffer = allocate_shared(bytes);
  std::memset(buffer.get(), 0xA5, bytes);
  return buffer;
}

void TestContext::parallel_for(int64_t count, int64_t /*grain*/, const Range& body) const {
  body(0, count);
}

void TestContext::host_gemm(const HostGemm& gemm) const {
  const std::vector<double> a = values_of(gemm.a);
  const std::vector<double> b = values_of(gemm.b);
  const int64_t depth = gemm.a.cols;
  for (int64_t row = 0; row < gemm.out.rows; ++row) {
    for (int64_t col = 0; col < gemm.out.cols; ++col) {
      double sum = 0.0;
      for (int64_t k = 0; k < depth; ++k) sum += a[row * depth + k] * b[col * depth + k];
      sum *= gemm.alpha;
      if (gemm.bias) sum += gemm.bias.load(0, col);
      if (gemm.accumulate) sum += gemm.out.load(row, col);
      gemm.out.store(row, col, static_cast<float>(sum));
    }
  }
}

ScratchMatrix make_matrix(const Context& context, DType dtype, int64_t rows, int64_t cols,
                          Placement placement) {
  const int64_t stride = cols + placement.gap;
  ScratchMatrix matrix(context, dtype, 1,
                       larger<int64_t>(placement.offset + rows * stride - placement.gap, 0));
  matrix.data = matrix.at<std::byte>(0, placement.offset * size_of(dtype));
  matrix.rows = rows;
  matrix.cols = cols;
  matrix.row_stride = stride;
  return matrix;
}

ScratchMatrix random_matrix(const Context& context, DType dtype, int64_t rows, int64_t cols,
                            unsigned seed, Placement placement, float deviation) {
  ScratchMatrix matrix = make_matrix(context, dtype, rows, cols, placement);
  std::mt19937 engine(seed);
  std::normal_distribution<float> gaussian;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      if (size_of(dtype) == 1) {
        *matrix.at<uint8_t>(row, col) = static_cast<uint8_t>(engine());
      } else {
        matrix.store(row, col, gaussian(engine) * deviation);
      }
    }
  }
  return matrix;
}

testing::AssertionResult same_bits(const Matrix& actual, const Matrix& expected) {
  synchronize();
  if (actual.rows != expected.rows || actual.cols != expected.cols ||
      actual.dtype != expected.dtype) {
    return testing::AssertionFailure() << "the shapes or dtypes differ";
  }
  for (int64_t row = 0; row < actual.rows; ++row) {
    for (int64_t col = 0; col < actual.cols; ++col) {
      if (bits_at(actual, row, col) == bits_at(expected, row, col)) continue;
      if (actual.dtype != DType::kByte && std::isnan(actual.load(row, col)) &&
          std::isnan(expected.load(row, col))) {
        continue;
      }
      return testing::AssertionFailure()
             << (testing::Message()
                 << "element (" << row << ", " << col << ") has bits 0x" << std::hex
                 << bits_at(actual, row, col) << ", not 0x" << bits_at(expected, row, col));
    }
  }
  return testing::AssertionSuccess();
}

double relative_error(const Matrix& actual, const Matrix& expected) {
  synchronize();
  const std::vector<double> got = values_of(actual);
  const std::vector<double> wanted = values_of(expected);
  double difference = 0.0;
  double norm = 0.0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    difference += (got.at(i) - wanted[i]) * (got.at(i) - wanted[i]);
    norm += wanted[i] * wanted[i];
  }
  return difference == 0.0 ? 0.0 : std::sqrt(difference / norm);
}

}  // namespace ottava::harness
