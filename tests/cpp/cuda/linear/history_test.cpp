#include <vector>

#include "harness/testing.h"
#include "ottava/backend/jobs.h"

namespace ottava::harness {
namespace {

ScratchMatrix advanced(DeviceType device, int64_t count) {
  const TestContext context(device);
  ScratchMatrix states = random_matrix(context, DType::kF32, count, History::kEntries + 16, 1);
  states.store(1, History::kObserved, float_of(kNanBits));
  std::vector<History> histories;
  for (int32_t i = 0; i < count; ++i) {
    const Reducer reducer = i % 2 == 0 ? Reducer::kMax : Reducer::kMostRecent;
    histories.push_back({states.at<float>(i, 0), {1 + i % 16, i % 3, reducer}});
  }
  context.run(AdvanceJob{histories});
  return states;
}

TEST(CudaHistory, AdvancesAsTheCpuDoes) {
  for (const int64_t count : {3, 1500}) {
    EXPECT_TRUE(same_bits(advanced(DeviceType::kCuda, count), advanced(DeviceType::kCpu, count)));
  }
}

}  // namespace
}  // namespace ottava::harness
