// The harness itself, and the device functions that kernels are built from.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/common/fp8.h"
#include "cuda/common/tile.h"
#include "harness/testing.h"
#include "ottava/grouped.h"
#include "ottava/matmul.h"
#include "ottava/recipe.h"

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
  cuda::CodeTable<F> table;
  run_grid(1, 64, [&] { table.fill(); });
  for (uint32_t top = 0; top < 0x10000; ++top) {
    const float values[] = {float_of(top << 16), float_of(top << 16 | 1),
                            float_of(top << 16 | 0xFFFF),
                            to_float(F16{static_cast<uint16_t>(top)})};
    const auto codes = cuda::encode_vec<F>(values, multiplier);
    const auto looked_up = [&] {
      if constexpr (cuda::kFitsCodeTable<F>) {
        return table.codes(values);
      } else {
        return cuda::saturating_codes<F>(values);
      }
    }();
    float decoded[4];
    cuda::decode_vec<F>(codes, decoded);
    for (int i = 0; i < 4; ++i) {
      ASSERT_EQ(codes.raw(i), encode<F>(values[i], multiplier)) << F::kName << " " << values[i];
      ASSERT_TRUE(!is_finite(values[i]) || looked_up.raw(i) == encode<F>(values[i], 1.0F));
      const float expected = F::decode(codes.raw(i));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(decoded[i])
                                       : bits_of(decoded[i]) == bits_of(expected));
    }
  }
}

TEST(CudaFp8, InstructionsAndTablesGiveThePortableCodes) {
  for (const Format format : kFormats) {
    for (const float multiplier : {1.0F, 0.0F, 1234.5F}) {
      with_format(format, [&]<class F>(F) { expect_portable_codes<F>(multiplier); });
    }
  }
}

// Shared memory serves the lanes of an access in groups that take 128 bytes, all 32 banks,
// together.
template <class Offset>
bool is_conflict_free(int width, const Offset& offset_of_thread) {
  std::array<std::set<int>, cuda::kTileThreads> banks;
  const int lanes = 128 / width;
  run_grid(1, cuda::kTileThreads,
           [&] { banks[threadIdx.x / lanes].insert(offset_of_thread() % 128 / width); });
  return std::all_of(banks.begin(), banks.begin() + cuda::kTileThreads / lanes,
                     [&](const std::set<int>& used) { return std::ssize(used) == lanes; });
}

TEST(CudaTile, StagingHasNoBankConflicts) {
  using cuda::patch_col, cuda::patch_row, cuda::StagedTile;
  EXPECT_TRUE(is_conflict_free(8, [] { return StagedTile::offset(patch_row(), patch_col()); }));
  EXPECT_TRUE(is_conflict_free(8, [] { return StagedTile::offset(patch_col(), patch_row()); }));
  EXPECT_TRUE(is_conflict_free(
      16, [] { return StagedTile::offset(threadIdx.x / 8, threadIdx.x % 8 * 16); }));
  EXPECT_FALSE(is_conflict_free(8, [] { return patch_col() * cuda::kTileSide + patch_row(); }));
}

TEST(CudaTile, GridReachesPastFourGigabytes) {
  const cuda::TileGrid grid((int64_t{1} << 33) + 1, 300);
  const cuda::Tile last = grid[grid.count() - 1];
  EXPECT_EQ(last.row, int64_t{1} << 33);
  EXPECT_EQ(last.col, 256);
}

TEST(CudaCapabilities, EachGpuRunsItsRecipesNatively) {
  const auto native = [](Gpu gpu) {
    const TestContext context(DeviceType::kCuda, gpu);
    std::set<std::string> names;
    for (const std::string& name : recipe_names()) {
      if (native_gemms(context, resolve(context, parse_recipe(name))) == 3) names.insert(name);
    }
    return names;
  };
  using Names = std::set<std::string>;
  EXPECT_EQ(native(Gpu::kHopper),
            (Names{"tensorwise", "delayed", "rowwise", "blockwise", "mxfp8", "mxfp8-32x32"}));
  EXPECT_EQ(native(Gpu::kAda), (Names{"tensorwise", "delayed"}));
  EXPECT_EQ(native(Gpu::kAmpere), Names{});
}

TEST(CudaCapabilities, FoldsAndSharesALaunchOnlyWhereTheModesAllowIt) {
  for (const Gpu gpu : {Gpu::kHopper, Gpu::kAda, Gpu::kAmpere}) {
    const TestContext context(DeviceType::kCuda, gpu);
    const Recipe mx = parse_recipe("mxfp8");
    const bool hopper = gpu == Gpu::kHopper;
    EXPECT_EQ(to_string(resolve(context, mx)), to_string(hopper ? folded(mx) : mx));
    const GroupPlan plan =
        plan_groups(context, parse_recipe("rowwise"), 4, 32, 64, DType::kBF16, true);
    EXPECT_EQ(plan.single_launch, hopper);
    EXPECT_EQ(plan.alignment, hopper ? kPadding : 1);
  }
}

}  // namespace
}  // namespace ottava::harness
