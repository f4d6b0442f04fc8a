#include "harness/testing.h"
#include "ottava/cast.h"

namespace ottava::harness {
namespace {

// Random codes under a scale that takes E4M3's 256 just past the range of `dtype`.
ScratchMatrix decoded_at_the_top(DeviceType device, Block block, DType dtype) {
  const TestContext context(device);
  const ScratchMatrix codes = random_matrix(context, DType::kByte, 33, 70, 1);
  const ScratchMatrix scales =
      make_matrix(context, DType::kF32, Block::count(block.rows, 33), Block::count(block.cols, 70));
  for (int64_t i = 0; i < scales.rows * scales.cols; ++i) {
    scales.store(i / scales.cols, i % scales.cols, dtype == DType::kF16 ? 0x1p8F : 0x1p120F);
  }
  *codes.at<uint8_t>(0, 0) = 0x78;
  ScratchMatrix values = make_matrix(context, dtype, 33, 70);
  dequantize(context, {codes, scales, Format::kE4M3, block}, values);
  return values;
}

TEST(CudaDecode, KeepsTheTopOfEachRangeFiniteAsTheCpuDoes) {
  for (const Block block : {Block{}, Block{32, 1}, Block{3, 5}}) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      const ScratchMatrix expected = decoded_at_the_top(DeviceType::kCpu, block, dtype);
      EXPECT_TRUE(is_finite(expected.load(0, 0)));
      EXPECT_TRUE(same_bits(decoded_at_the_top(DeviceType::kCuda, block, dtype), expected));
    }
  }
}

}  // namespace
}  // namespace ottava::harness
