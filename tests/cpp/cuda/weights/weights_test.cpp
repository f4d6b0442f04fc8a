#include <cstring>
#include <vector>

#include "harness/testing.h"
#include "ottava/cache.h"
#include "ottava/packing.h"
#include "ottava/recipe.h"

namespace ottava::harness {
namespace {

using Results = std::vector<ScratchMatrix>;

constexpr std::array kCasts = {
    "e4m3/-1x-1/amax",          "e4m3/1x-1/pow2/wide@3x70", "e4m3/128x128/pow2", "e4m3/1x32/pow2",
    "e5m2/32x32/pow2/wide@0x0", "hif8/-1x-1/amax/wide@0x0", "e4m3/5x3/amax"};
// Flat codes; rows that end inside a run; rows shorter than one.
constexpr std::array kShapes = {Block{33, 144}, Block{130, 37}, Block{9, 3}};

ScratchMatrix zero_bytes(const Context& context, int64_t count) {
  ScratchMatrix bytes = make_matrix(context, DType::kByte, 1, count);
  std::memset(bytes.data, 0, count);
  return bytes;
}

struct Weight : Packed {
  Weight(const Context& context, Block shape, const CastSpec& spec)
      : codes(zero_bytes(context, operand_bytes(shape.rows, shape.cols, spec))),
        bytes(zero_bytes(context, shape.rows * shape.cols)) {
    operand = operand_view(codes.data, shape.rows, shape.cols, spec);
    remainder = static_cast<uint8_t*>(bytes.data);
    dither = spec.dither;
  }

  ScratchMatrix codes;
  ScratchMatrix bytes;
};

/// Rows of very different sizes, one of them zero.
ScratchMatrix uneven_values(const Context& context, DType dtype, Block shape) {
  ScratchMatrix values = random_matrix(context, dtype, shape.rows, shape.cols, 1, {.offset = 1});
  for (int64_t row = 0; row < shape.rows; ++row) {
    const float size = row == 2 ? 0.0F : float_of(power_of_two_bits(-static_cast<int>(row % 23)));
    for (int64_t col = 0; col < shape.cols; ++col) {
      values.store(row, col, values.load(row, col) * size);
    }
  }
  return values;
}

template <class Run>
void expect_same_on_both(const Run& run, const char* what) {
  const Results on_gpu = run(TestContext(DeviceType::kCuda));
  const Results on_cpu = run(TestContext(DeviceType::kCpu));
  for (size_t i = 0; i < on_cpu.size(); ++i) {
    EXPECT_TRUE(same_bits(on_gpu[i], on_cpu[i])) << what << ", result " << i;
  }
}

Results pack_and_read(const Context& context, Block shape, const CastSpec& spec, DType dtype) {
  const ScratchMatrix values = uneven_values(context, dtype, shape);
  values.store(1, 1, float_of(kInfinityBits));
  const ScratchMatrix key = random_matrix(context, DType::kByte, 1, 4, 2);
  Results results;
  for (const bool stochastic : {false, true}) {
    Weight weight(context, shape, spec);
    pack(context, {values.data, dtype}, weight, stochastic ? key.at<uint32_t>(0, 0) : nullptr);
    if (!stochastic) weight.remainder = nullptr;
    const ScratchMatrix read = make_matrix(context, dtype, shape.rows, shape.cols);
    // In two parts, the second of which is not aligned.
    const uint32_t* noise = stochastic ? key.at<uint32_t>(0, 0) : nullptr;
    unpack(context, weight, {read.data, dtype}, {0, shape.cols, noise});
    unpack(context, weight, {read.slice_rows(1, shape.rows - 1).data, dtype},
           {shape.cols, weight.count() - shape.cols, noise});
    const Weight other(context, shape.t(), spec);
    transpose(context, weight, spec, other.operand);
    results.insert(results.end(), {weight.codes, weight.bytes, read, other.codes});
  }
  synchronize();
  return results;
}

TEST(CudaPacked, PacksUnpacksAndTransposesAsTheCpuDoes) {
  constexpr std::array kDTypes = {DType::kF32, DType::kBF16, DType::kF16};
  size_t turn = 0;
  for (const char* cast : kCasts) {
    for (const Block shape : kShapes) {
      const DType dtype = kDTypes[turn++ % 4 % 3];
      expect_same_on_both(
          [&](const Context& on) {
            return pack_and_read(on, shape, parse_weight_cast(cast), dtype);
          },
          cast);
    }
  }
}

Results two_steps(const Context& context, optim::States states, std::span<const Block> shapes,
                  double lr) {
  Results results = {zero_bytes(context, sizeof(optim::StepStatus))};
  std::vector<optim::Update<Packed>> updates;
  for (uint32_t i = 0; i < kCasts.size(); ++i) {
    const Block shape = shapes[i % shapes.size()];
    const Weight weight(context, shape, parse_weight_cast(kCasts[i]));
    const ScratchMatrix values = uneven_values(context, DType::kBF16, shape);
    const ScratchMatrix start = uneven_values(context, DType::kF32, shape);
    start.store(3, 1, float_of(kNanBits));
    pack(context, {start.data, start.dtype}, weight);
    const ScratchMatrix moments = zero_bytes(context, state_bytes(states, weight.count(), false));
    const ScratchMatrix step = zero_bytes(context, sizeof(int64_t));
    const optim::Gradient gradient{{values.data, values.dtype}, nullptr, weight.count()};
    updates.push_back({weight, {gradient, moments.data, step.at<int64_t>(0, 0), i}});
    results.insert(results.end(), {weight.codes, weight.bytes, start, values, moments, step});
  }
  auto* status = results[0].at<optim::StepStatus>(0, 0);
  *status = {};
  for (int step = 0; step < 2; ++step) {
    update(context, updates, {.lr = lr, .states = states, .status = status});
  }
  synchronize();
  EXPECT_EQ(*updates[0].state.step, 2);
  return results;
}

TEST(CudaPacked, StepsAsTheCpuDoes) {
  for (const optim::States states : optim::kAllStates) {
    expect_same_on_both([&](const Context& on) { return two_steps(on, states, kShapes, 0.1); },
                        "a step");
  }
}

// Large steps change the scales, and small ones let the first pass skip.
TEST(CudaPacked, StepsRegularWeightsAsTheCpuDoes) {
  constexpr std::array kRegular = {Block{66, 256}, Block{32, 48}, Block{132, 128}, Block{8, 64}};
  for (const auto& [states, lr] : {std::pair{optim::States::kFp8, 1e-4},
                                   {optim::States::kFp8, 2.0},
                                   {optim::States::kMxFp8, 1e-2},
                                   {optim::States::kFp32, 1e-6}}) {
    expect_same_on_both([&, states = states, lr = lr](
                            const Context& on) { return two_steps(on, states, kRegular, lr); },
                        "a step");
  }
}

TEST(CudaCache, CastsOnlyWhenTheClockHasMovedOrIsNotPositive) {
  const TestContext context(DeviceType::kCuda);
  const CastSpec spec;
  const ScratchMatrix values = make_matrix(context, DType::kF32, 1, 1);
  const Weight cached(context, {1, 1}, spec);
  const Results parts = {zero_bytes(context, 8), zero_bytes(context, sizeof(CacheVersion)),
                         zero_bytes(context, 4)};
  auto* clock = parts[0].at<int64_t>(0, 0);
  auto* version = parts[1].at<CacheVersion>(0, 0);
  std::vector<float> scales;
  for (const int64_t time : {1, 1, 2, -5, -5, 3, 3}) {
    *clock = time;
    values.store(0, 0, E4M3::kLargest * static_cast<float>(scales.size() + 1));
    refresh(context, values, spec, cached.operand, {clock, version, parts[2].at<int32_t>(0, 0)});
    synchronize();
    scales.push_back(cached.operand.scales.load(0, 0));
  }
  EXPECT_EQ(scales, (std::vector<float>{1, 1, 3, 4, 5, 6, 6}));
  EXPECT_EQ(version->hits, 2);
  EXPECT_EQ(version->misses, 5);
}

}  // namespace
}  // namespace ottava::harness
