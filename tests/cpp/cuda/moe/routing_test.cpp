#include "ottava/backend/moe.h"

#include <algorithm>
#include <random>
#include <vector>

#include "harness/testing.h"

namespace ottava::harness {
namespace {

template <class T>
struct DeviceArray {
  DeviceArray(const Context& context, int64_t count)
      : buffer(context.allocate(count * int64_t{sizeof(T)})), size(count) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(buffer.get()); }
  [[nodiscard]] std::vector<T> values() const { return {data(), data() + size}; }

  Buffer buffer;
  int64_t size;
};

struct Routes {
  std::vector<int64_t> places;
  std::vector<int32_t> ends;
  std::vector<int64_t> row_experts;

  bool operator==(const Routes&) const = default;
};

Routes routed(DeviceType device, const ExpertRuns& runs, const std::vector<int64_t>& chosen) {
  const TestContext context(device);
  const auto count = static_cast<int64_t>(chosen.size());
  const int64_t rows = runs.rows_for(count);
  const DeviceArray<int64_t> choices(context, count);
  const DeviceArray<int64_t> places(context, count);
  const DeviceArray<int32_t> ends(context, runs.experts);
  const DeviceArray<int64_t> row_experts(context, rows);
  std::copy(chosen.begin(), chosen.end(), choices.data());
  context.run(
      RouteJob{runs, choices.data(), count, rows, places.data(), ends.data(), row_experts.data()});
  synchronize();
  return {places.values(), ends.values(), row_experts.values()};
}

void expect_as_on_the_cpu(const ExpertRuns& runs, int64_t count) {
  std::mt19937 draw(count);
  std::vector<int64_t> choices(count);
  for (int64_t& choice : choices) {
    choice = static_cast<int64_t>(std::min(draw() % runs.experts, draw() % runs.experts));
  }
  EXPECT_EQ(routed(DeviceType::kCuda, runs, choices), routed(DeviceType::kCpu, runs, choices))
      << count << " choices of " << runs.experts << " experts";
}

TEST(CudaRouting, SortsAsTheCpuDoes) {
  for (const ExpertRuns& runs : {ExpertRuns{1, 1, false}, ExpertRuns{5, 1, true},
                                 ExpertRuns{8, 128, false}, ExpertRuns{70, 16, true}}) {
    for (const int64_t count : {0, 1, 33, 700}) expect_as_on_the_cpu(runs, count);
  }
}

TEST(CudaRouting, SortsInLongerChunksWhenThereAreMany) {
  expect_as_on_the_cpu({3, 16, true}, 66001);
}

TEST(CudaRouting, GivesAnUnknownExpertNoRow) {
  const std::vector<int64_t> choices = {1, -1, 2, 0, (int64_t{1} << 32) + 1, 1};
  EXPECT_EQ(routed(DeviceType::kCuda, {2, 1, false}, choices).places,
            (std::vector<int64_t>{1, 6, 6, 0, 6, 2}));
  EXPECT_THROW(routed(DeviceType::kCpu, {2, 1, false}, choices), std::out_of_range);
}

}  // namespace
}  // namespace ottava::harness
