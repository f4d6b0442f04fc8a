#include "ottava/scaled_fp16.h"

#include <array>

#include "harness/testing.h"

namespace ottava::harness {
namespace {

// The scaled fp16 values, and what they decode to.
std::array<ScratchMatrix, 2> round_trip(DeviceType device, DType dtype, int64_t cols,
                                        Placement placement) {
  const TestContext context(device);
  const ScratchMatrix values = random_matrix(context, dtype, 3, cols, 1, placement);
  values.store(1, 0, float_of(kInfinityBits));
  values.store(2, cols - 1, 60000.0F);
  const ScratchMatrix exponents =
      make_matrix(context, DType::kE8M0, 3, ceil_div(cols, kScaledFp16Block));
  const ScratchMatrix scaled = make_matrix(context, DType::kF16, 3, cols, placement);
  const ScratchMatrix decoded = make_matrix(context, dtype, 3, cols, placement);
  propose_exponents(context, values, exponents);
  encode_scaled_fp16(context, values, exponents, 3, scaled);
  decode_scaled_fp16(context, scaled, exponents, 3, 1.0F / 3, decoded);
  synchronize();
  return {scaled, decoded};
}

TEST(CudaScaledFp16, EncodesAndDecodesAsTheCpuDoes) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    for (const int64_t cols : {1, 1024, 2061}) {
      for (const Placement placement : {Placement{}, Placement{1, 3}}) {
        const auto actual = round_trip(DeviceType::kCuda, dtype, cols, placement);
        const auto expected = round_trip(DeviceType::kCpu, dtype, cols, placement);
        EXPECT_TRUE(same_bits(actual[0], expected[0]));
        EXPECT_TRUE(same_bits(actual[1], expected[1]));
      }
    }
  }
}

}  // namespace
}  // namespace ottava::harness
