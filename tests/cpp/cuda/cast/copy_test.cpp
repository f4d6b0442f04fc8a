// Copies on CUDA give the CPU's bits, and touch nothing else.
#include <random>

#include "core/runtime/download.h"
#include "harness/testing.h"
#include "ottava/backend/jobs.h"

namespace ottava::harness {
namespace {

struct Strided {
  DType dtype = DType::kByte;
  int64_t rows = 0;
  int64_t cols = 0;
  bool column_major = false;
  Placement placement;
  int64_t col_step = 1;  // zero repeats one column
};

// `whole` receives the storage, gaps and all.
Matrix make(const Context& context, const Strided& strided, unsigned seed, ScratchMatrix& whole) {
  const int64_t lines = strided.column_major ? strided.cols : strided.rows;
  const int64_t length = strided.column_major ? strided.rows : strided.cols;
  const int64_t stride = length * larger<int64_t>(strided.col_step, 1) + strided.placement.gap;
  whole = random_matrix(context, strided.dtype, lines, stride, seed, {strided.placement.offset});
  const Matrix view{whole.data, strided.dtype, lines, length, stride, strided.col_step};
  return strided.column_major ? view.t() : view;
}

ScratchMatrix copied(DeviceType device, const Strided& from, const Strided& to, bool accumulate) {
  const TestContext context(device);
  ScratchMatrix source;
  ScratchMatrix result;
  context.run(CopyJob{from.rows > 0 ? make(context, from, 1, source) : Matrix{},
                      make(context, to, 2, result), accumulate});
  return result;
}

testing::AssertionResult copies_as_cpu(const Strided& from, const Strided& to,
                                       bool accumulate = false) {
  return same_bits(copied(DeviceType::kCuda, from, to, accumulate),
                   copied(DeviceType::kCpu, from, to, accumulate));
}

TEST(CudaCopy, TransposesBytes) {
  EXPECT_TRUE(copies_as_cpu({DType::kByte, 272, 144, true}, {DType::kByte, 272, 144}));
  EXPECT_TRUE(copies_as_cpu({DType::kByte, 131, 250}, {DType::kByte, 144, 256, true}));
}

TEST(CudaCopy, ConvertsScalesBothWays) {
  EXPECT_TRUE(copies_as_cpu({DType::kE8M0, 33, 5}, {DType::kF32, 48, 5, true}));
  EXPECT_TRUE(copies_as_cpu({DType::kE8M0, 16, 16}, {DType::kE8M0, 16, 16}));
}

TEST(CudaCopy, DownloadsToTheHost) {
  const TestContext context(DeviceType::kCuda);
  const ScratchMatrix matrix = random_matrix(context, DType::kBF16, 5, 7, 1, {1, 2});
  EXPECT_TRUE(same_bits(download(context, matrix), matrix));
}

TEST(CudaCopy, TakesAnyStridesAndDtypes) {
  std::minstd_rand engine(5);
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[engine() % choices.size()];
  };
  for (int i = 0; i < 400; ++i) {
    const auto random_strided = [&](int64_t rows, int64_t cols, int64_t odd_step) {
      return Strided{i % 3 == 0 ? DType::kByte : pick({DType::kF32, DType::kBF16, DType::kF16}),
                     rows,
                     cols,
                     pick({false, false, true}),
                     {pick({0, 0, 0, 1}), pick({0, 0, 16, 3})},
                     pick({false, false, false, true}) ? odd_step : 1};
    };
    const bool accumulate = i % 3 == 1;
    Strided from = random_strided(pick({1, 16, 29, 70}), pick({1, 13, 32, 80}), pick({0, 2}));
    const Strided to = random_strided(from.rows + (accumulate ? 0 : pick({0, 0, 3})),
                                      from.cols + (accumulate ? 0 : pick({0, 3, 16})), 2);
    if (!accumulate && i % 10 == 0) from.rows = 0;
    EXPECT_TRUE(copies_as_cpu(from, to, accumulate)) << "case " << i;
  }
}

}  // namespace
}  // namespace ottava::harness
