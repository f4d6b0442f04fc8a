// Contexts, data and comparisons for running one job on both back ends.
#pragma once

#include <gtest/gtest.h>

#include "harness/device.h"

namespace ottava::harness {

/// Its allocations have exactly the size asked for, and start filled with 0xA5.
class TestContext : public Context {
 public:
  explicit TestContext(DeviceType type, Gpu gpu = Gpu::kHopper);

  [[nodiscard]] DeviceType device_type() const override { return type_; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] Buffer allocate(int64_t bytes) const override;
  void parallel_for(int64_t count, int64_t grain, const Range& body) const override;
  void host_gemm(const HostGemm& gemm) const override;

 private:
  DeviceType type_;
};

/// In elements: how far a matrix starts from an aligned address, and the gap after each row.
struct Placement {
  int64_t offset = 0;
  int64_t gap = 0;
};

/// A row-major matrix whose allocation ends with its last element.
ScratchMatrix make_matrix(const Context& context, DType dtype, int64_t rows, int64_t cols,
                          Placement placement = {});

/// Gaussian values times `deviation`, or uniform bytes. One seed gives one matrix.
ScratchMatrix random_matrix(const Context& context, DType dtype, int64_t rows, int64_t cols,
                            unsigned seed, Placement placement = {}, float deviation = 1.0F);

/// Whether all elements have the same bits, or are both NaN. Waits for the GPU, as the next does.
testing::AssertionResult same_bits(const Matrix& actual, const Matrix& expected);

/// The norm of the difference over that of `expected`.
double relative_error(const Matrix& actual, const Matrix& expected);

}  // namespace ottava::harness
