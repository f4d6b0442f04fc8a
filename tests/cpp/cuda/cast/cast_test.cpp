// Casts, amaxes and decoding on CUDA give the CPU's bits.
#include "ottava/cast.h"

#include <array>
#include <random>
#include <string>
#include <vector>

#include "harness/testing.h"
#include "ottava/backend/jobs.h"
#include "ottava/recipe.h"

namespace ottava::harness {
namespace {

constexpr std::array kFloatTypes = {DType::kBF16, DType::kF16, DType::kF32};

// The named recipes' casts, then blocks that take every other path.
constexpr std::array kCasts = {
    "e4m3/-1x-1/amax",  "e5m2/-1x-1/delayed",    "hif8/-1x-1/amax",   "e4m3/1x-1/pow2",
    "e4m3/1x128/pow2",  "e4m3/128x128/pow2",     "e4m3/1x32/pow2",    "e4m3/32x32/pow2",
    "e5m2/32x1/amax",   "e5m2/128x1/pow2-floor", "hif8/1x32/amax",    "e4m3/-1x1/amax",
    "e4m3/-1x-1/0.001", "e4m3/4x64/amax",        "e4m3/32x256/pow2",  "e5m2/96x5/amax",
    "hif8/3x5/amax",    "e4m3/1x1/pow2",         "e4m3/16x16/0.0125", "e4m3/1x128/0.5"};

struct Case {
  std::string cast;
  DType dtype = DType::kBF16;
  int64_t rows = 144;
  int64_t cols = 272;
  Placement placement;
  bool row_major = true;
  bool column_major = true;
  bool padded = true;
  bool extremes = false;
  int32_t skip = 0;
  Dither dither;
};

// Magnitudes vary from row to row and from column to column, so that no two blocks scale alike.
ScratchMatrix make_input(const Context& context, const Case& c) {
  ScratchMatrix input = random_matrix(context, c.dtype, c.rows, c.cols, 7, c.placement);
  for (int64_t i = 0; i < c.rows * c.cols; ++i) {
    const int64_t row = i / c.cols;
    const int64_t col = i % c.cols;
    const auto exponent = static_cast<int>(row % 7 + col % 5 - row / 32 % 4 - col / 32 % 3);
    input.store(row, col, input.load(row, col) * float_of(power_of_two_bits(exponent)));
  }
  if (!c.extremes) return input;
  std::minstd_rand engine(3);
  for (int64_t col = 0; col < c.cols; ++col) input.store(c.rows / 2, col, -0.0F);
  for (const uint32_t bits : {0x7F800000U, 0xFF800000U, 0x7FC00000U, 0x7F7F0000U, 0x00010000U}) {
    input.store(engine() % c.rows, engine() % c.cols, float_of(bits));
  }
  return input;
}

// Either the operand layout or separate, unaligned codes and scales. `parts` gets all its bytes.
Quantized make_result(const Context& context, const Case& c, int64_t rows, int64_t cols,
                      const CastSpec& spec, std::vector<ScratchMatrix>& parts) {
  if (c.padded) {
    parts.push_back(make_matrix(context, DType::kByte, 1, operand_bytes(rows, cols, spec)));
    return operand_view(parts.back().data, rows, cols, spec);
  }
  const ScratchMatrix codes = make_matrix(context, DType::kByte, rows, cols, c.placement);
  const ScratchMatrix scales =
      make_matrix(context, spec.scale_dtype(), Block::count(spec.block.rows, rows),
                  Block::count(spec.block.cols, cols));
  parts.insert(parts.end(), {codes, scales});
  return {codes, scales, spec.format, spec.block};
}

// All that a cast writes, and its results decoded again. The column sums come first.
std::vector<ScratchMatrix> run(DeviceType device, const Case& c) {
  const TestContext context(device);
  CastSpec spec = parse_cast(c.cast);
  spec.dither = c.dither;
  const ScratchMatrix input = make_input(context, c);
  std::vector parts = {make_matrix(context, DType::kF32, 1, c.cols),
                       make_matrix(context, DType::kF32, 1, 1)};
  const ScratchMatrix history = make_matrix(context, DType::kF32, 1, History::kEntries);
  // No history, one that clips, one that fits, and one that would underflow.
  constexpr std::array kBases = {0.0F, 0.01F, 20.0F, 1e9F};
  history.store(0, History::kBasis, kBases.at((c.rows + c.cols) % kBases.size()));
  const Buffer skip = context.allocate(sizeof(int32_t));
  *static_cast<int32_t*>(skip.get()) = c.skip;

  CastOptions options{.history = history.at<float>(0, 0)};
  if (c.skip == 0) {
    options.amax = parts[1].at<float>(0, 0);
    options.column_sums = parts[0];
  } else {
    options.skip = static_cast<int32_t*>(skip.get());
  }
  const Quantized out =
      c.row_major ? make_result(context, c, c.rows, c.cols, spec, parts) : Quantized{};
  const Quantized out_t =
      c.column_major ? make_result(context, c, c.cols, c.rows, spec, parts) : Quantized{};
  cast(context, input, spec, out, out_t, options);
  for (const Quantized& result : {out, out_t.t()}) {
    if (!result || c.skip != 0) continue;
    parts.push_back(make_matrix(context, c.dtype, c.rows, c.cols, c.placement));
    dequantize(context, result, parts.back());
  }
  return parts;
}

void expect_cpu_results(const Case& c) {
  SCOPED_TRACE(testing::Message() << c.cast << " of " << c.rows << " x " << c.cols << ", dtype "
                                  << static_cast<int>(c.dtype) << ", padded " << c.padded);
  const std::vector actual = run(DeviceType::kCuda, c);
  const std::vector expected = run(DeviceType::kCpu, c);
  if (!c.extremes) {
    EXPECT_LT(relative_error(actual[0], expected[0]), 1e-6);
  }
  for (size_t part = 1; part < expected.size(); ++part) {
    EXPECT_TRUE(same_bits(actual[part], expected[part])) << "part " << part;
  }
}

TEST(CudaCast, WritesOperandsInBothOrientations) {
  for (const char* cast : kCasts) expect_cpu_results({.cast = cast});
}

TEST(CudaCast, KeepsNonFiniteValuesAndExtremes) {
  for (size_t i = 0; i < kCasts.size(); ++i) {
    expect_cpu_results({kCasts[i], kFloatTypes[i % 3], 131, 140, {}, true, true, true, true});
  }
}

TEST(CudaCast, WritesMxScalesFourAtATime) {
  for (const char* cast : {"e4m3/1x32/pow2", "e4m3/32x32/pow2", "e4m3/32x1/pow2"}) {
    expect_cpu_results({.cast = cast, .rows = 100, .cols = 256, .padded = false});
  }
}

TEST(CudaCast, TakesAnyShapeAlignmentAndOrientation) {
  std::minstd_rand engine(11);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[engine() % choices.size()];
  };
  for (size_t i = 0; i < 6 * kCasts.size(); ++i) {
    const int64_t layouts = pick({0, 1, 1, 2, 2, 3, 3, 3});
    expect_cpu_results({.cast = kCasts[i % kCasts.size()],
                        .dtype = kFloatTypes[i % 3],
                        .rows = pick({1, 2, 17, 32, 127, 130}),
                        .cols = pick({1, 7, 50, 64, 128, 129, 200}),
                        .placement = {pick({0, 0, 1, 8}), pick({0, 0, 3, 8})},
                        .row_major = layouts % 2 == 1,
                        .column_major = layouts >= 2,
                        .padded = pick({0, 1}) == 1});
  }
}

TEST(CudaCast, DithersAWeight) {
  constexpr std::array kWidths = {Dither::kWide, Dither::kNarrow};
  for (size_t i = 0; i < kCasts.size(); ++i) {
    expect_cpu_results({.cast = kCasts[i],
                        .dtype = kFloatTypes[i % 3],
                        .rows = 131,
                        .cols = 140,
                        .extremes = i % 2 == 0,
                        .dither = {kWidths[i / 2 % 2], 5, 1000}});
  }
}

TEST(CudaCast, CoversMoreThanOneBandOfTiles) {
  expect_cpu_results({.cast = "e4m3/1x-1/pow2", .rows = 1160, .cols = 136});
}

TEST(CudaCast, WritesNothingWhenSkipped) {
  for (const char* cast : {"e4m3/-1x-1/amax", "e4m3/1x32/pow2", "hif8/3x5/amax"}) {
    expect_cpu_results({.cast = cast, .rows = 40, .cols = 40, .skip = 1});
  }
}

ScratchMatrix every_value_encoded(DeviceType device, DType dtype, const CastSpec& spec) {
  const TestContext context(device);
  const ScratchMatrix input = make_matrix(context, dtype, 256, 256);
  for (int i = 0; i < 0x10000; ++i) *input.at<uint16_t>(i / 256, i % 256) = i;
  ScratchMatrix bytes = make_matrix(context, DType::kByte, 1, operand_bytes(256, 256, spec));
  cast(context, input, spec, operand_view(bytes.data, 256, 256, spec));
  return bytes;
}

TEST(CudaCast, EncodesEveryBf16Value) {
  for (const char* cast : {"e4m3/-1x-1/1", "e5m2/-1x-1/0.3", "hif8/-1x-1/1", "hif8/-1x-1/0.3"}) {
    EXPECT_TRUE(same_bits(every_value_encoded(DeviceType::kCuda, DType::kBF16, parse_cast(cast)),
                          every_value_encoded(DeviceType::kCpu, DType::kBF16, parse_cast(cast))))
        << cast;
  }
}

// The largest value is at `position`, and 2.0 is what the target holds.
float whole_amax(DType dtype, int64_t count, int64_t position, float value, bool accumulate) {
  const TestContext context(DeviceType::kCuda);
  const ScratchMatrix input = random_matrix(context, dtype, 1, count, 5, {}, 0.01F);
  input.store(0, position, value);
  const ScratchMatrix result = make_matrix(context, DType::kF32, 1, 1);
  result.store(0, 0, 2.0F);
  context.run(AmaxJob{.input = input, .second = {result, {}}, .accumulate = accumulate});
  synchronize();
  return result.load(0, 0);
}

TEST(CudaAmax, ReadsEveryPartOfALongRow) {
  constexpr int64_t kCount = 90'003;
  for (const int64_t position : {int64_t{0}, int64_t{20'001}, int64_t{81'919}, kCount - 1}) {
    EXPECT_EQ(whole_amax(kFloatTypes[position % 3], kCount, position, -1.5F, false), 1.5F);
  }
}

TEST(CudaAmax, AccumulatesOnlyWhenAsked) {
  EXPECT_EQ(whole_amax(DType::kBF16, 9, 8, 1.5F, true), 2.0F);
  EXPECT_EQ(whole_amax(DType::kBF16, 9, 8, 2.5F, true), 2.5F);
}

}  // namespace
}  // namespace ottava::harness
