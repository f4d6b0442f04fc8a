// The harness itself, and the device functions that kernels are built from.
#include <gtest/gtest.h>

#include <vector>

#include "cuda/fp8.h"
#include "cuda/warp.h"
#include "harness/testing.h"

namespace ottava::harness {
namespace {

TEST(Harness, AMissingBarrierGivesAWrongResult) {
  for (const bool barrier : {true, false}) {
    int wrong = 0;
    run_grid(3, 64, [&] {
      __shared__ unsigned message;
      if (threadIdx.x == 0) message = blockIdx.x + 1;
      if (barrier) __syncthreads();
      wrong += message != blockIdx.x + 1 ? 1 : 0;
    });
    EXPECT_EQ(wrong == 0, barrier);
  }
}

TEST(HarnessDeathTest, ADivergentShuffleAborts) {
  const auto kernel = [] {
    if (threadIdx.x != 5) cuda::warp_sum(1.0F);
  };
  EXPECT_DEATH(run_grid(1, 32, kernel), "only some lanes");
}

TEST(CudaWarp, ReducesGroupsAndBlocks) {
  run_grid(3, 96, [] {
    const unsigned thread = threadIdx.x;
    EXPECT_EQ(cuda::warp_max<4>(thread), thread | 3);
    EXPECT_EQ((cuda::warp_max<4, 8>(thread)), thread | 24);
    EXPECT_EQ(cuda::block_max(thread), 95);
    EXPECT_EQ(cuda::block_sum(thread), 95 * 48);
  });
}

template <class F>
void expect_portable_codes(float multiplier) {
  for (uint32_t top = 0; top < 0x10000; ++top) {
    const float values[] = {float_of(top << 16), float_of(top << 16 | 1),
                            float_of(top << 16 | 0xFFFF),
                            to_float(F16{static_cast<uint16_t>(top)})};
    const auto codes = cuda::encode_pack<F>(values, multiplier);
    float decoded[4];
    cuda::decode_pack<F>(codes, decoded);
    for (int i = 0; i < 4; ++i) {
      ASSERT_EQ(codes.raw(i), encode<F>(values[i], multiplier)) << F::kName << " " << values[i];
      const float expected = F::decode(codes.raw(i));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(decoded[i])
                                       : bits_of(decoded[i]) == bits_of(expected));
    }
  }
}

TEST(CudaFp8, InstructionsGiveThePortableCodes) {
  for (const Format format : kFormats) {
    for (const float multiplier : {1.0F, 0.0F, 1234.5F}) {
      with_format(format, [&]<class F>(F) { expect_portable_codes<F>(multiplier); });
    }
  }
}

}  // namespace
}  // namespace ottava::harness
