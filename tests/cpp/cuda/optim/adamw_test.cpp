#include "ottava/optim/adamw.h"

#include <cstring>
#include <vector>

#include "harness/testing.h"
#include "ottava/backend/optim.h"

namespace ottava::harness {
namespace {

using optim::States;
using Results = std::vector<ScratchMatrix>;

/// Zero bytes, which compare exactly whatever they come to hold.
ScratchMatrix zeros(const Context& context, int64_t bytes) {
  ScratchMatrix matrix = make_matrix(context, DType::kByte, 1, bytes);
  if (bytes > 0) std::memset(matrix.data, 0, bytes);
  return matrix;
}

template <class T>
T* as(const Matrix& matrix) {
  return static_cast<T*>(matrix.data);
}

template <class Run>
void expect_as_on_the_cpu(const Run& run) {
  const Results found = run(TestContext(DeviceType::kCuda));
  const Results expected = run(TestContext(DeviceType::kCpu));
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(same_bits(found[i], expected[i])) << "result " << i;
  }
}

/// Gaussian, with sizes that differ widely within a block, and some zeros.
ScratchMatrix spread_values(const Context& context, DType dtype, int64_t count, unsigned seed) {
  ScratchMatrix values = random_matrix(context, dtype, 1, count, seed, {.offset = seed % 4 / 3});
  for (int64_t i = 0; i < count; ++i) {
    const int exponent = -static_cast<int>(i * 7 % (1 + i / 128 % 9 * 9));
    const float size = i % 11 == 0 ? 0.0F : float_of(power_of_two_bits(exponent));
    values.store(0, i, values.load(0, i) * size);
  }
  return values;
}

struct Training {
  std::vector<int64_t> sizes;
  optim::Settings settings;
  int steps = 2;
  bool poisoned = false;
  bool with_masters = false;  ///< for the 16-bit parameters

  /// The status, the skip counts, and each parameter with its moments and step count.
  Results operator()(const Context& context) const {
    constexpr std::array kDTypes = {DType::kF32, DType::kBF16, DType::kF16};
    const ScratchMatrix numbers = make_matrix(context, DType::kF32, 1, 2);
    numbers.store(0, 0, 0.01F);
    numbers.store(0, 1, 0.3F);
    Results results = {make_matrix(context, DType::kF32, 1, 3), zeros(context, 16)};
    Results inputs;
    std::vector<optim::Gradient> gradients;
    std::vector<optim::Update<optim::Dense>> updates;
    std::vector<optim::Update<optim::WithMaster>> with_master;
    for (unsigned i = 0; i < sizes.size(); ++i) {
      const int64_t count = sizes[i];
      const auto parameter =
          random_matrix(context, kDTypes[i % 3], 1, count, i, {.offset = i % 5 / 4});
      const auto gradient = spread_values(context, kDTypes[i / 2 % 3], count, i + 1);
      const auto moments = zeros(context, state_bytes(settings.states, count, settings.amsgrad));
      const auto step = zeros(context, 8);
      if (poisoned && i + 1 == sizes.size()) gradient.store(0, count - 1, float_of(kNanBits));
      gradients.push_back(
          {{gradient.data, gradient.dtype}, i % 2 == 0 ? nullptr : numbers.at<float>(0, 1), count});
      const optim::Dense values{parameter.data, parameter.dtype};
      const optim::ParameterState state{gradients.back(), moments.data, as<int64_t>(step),
                                        1000 * i};
      inputs.push_back(gradient);
      results.insert(results.end(), {parameter, moments, step});
      if (with_masters && parameter.dtype != DType::kF32) {
        results.push_back(zeros(context, 4 * count));
        with_master.push_back({{values, as<float>(results.back())}, state});
      } else {
        updates.push_back({values, state});
      }
    }

    optim::Settings with = settings;
    with.device_lr = numbers.at<float>(0, 0);
    with.status = as<optim::StepStatus>(results[0]);
    for (int step = 0; step < steps; ++step) {
      const ScratchMatrix total = zeros(context, 8);
      optim::add_squared_norm(context, gradients, 0.5, as<double>(total));
      optim::compute_step_status(context, {.squared_norm = as<double>(total),
                                           .max_norm = 1.0 + step,
                                           .status = as<optim::StepStatus>(results[0]),
                                           .skips = as<optim::SkipCounts>(results[1])});
      optim::update<optim::Dense>(context, updates, with);
      optim::update<optim::WithMaster>(context, with_master, with);
      synchronize();
      if (!poisoned) results.push_back(total);
    }
    return results;
  }
};

TEST(CudaAdamW, UpdatesAsTheCpuDoes) {
  for (const States states : optim::kAllStates) {
    for (const bool amsgrad : {false, true}) {
      expect_as_on_the_cpu(Training{{1300, 2049, 0, 512, 129, 1, 47},
                                    {.amsgrad = amsgrad, .maximize = amsgrad, .states = states}});
    }
  }
}

TEST(CudaAdamW, UpdatesWholeWarpsOfRunsAsTheCpuDoes) {
  for (const States states : optim::kAllStates) {
    expect_as_on_the_cpu(Training{{2560, 512, 1024, 512, 512, 1536}, {.states = states}});
  }
}

TEST(CudaAdamW, UpdatesMasterWeightsAsTheCpuDoes) {
  for (const States states : optim::kAllStates) {
    expect_as_on_the_cpu(Training{
        .sizes = {3, 2049, 512, 5, 129, 47}, .settings = {.states = states}, .with_masters = true});
  }
}

TEST(CudaAdamW, TakesMoreTensorsThanOneUploadHolds) {
  std::vector<int64_t> sizes(900);
  for (size_t i = 0; i < sizes.size(); i += 7) sizes[i] = 1 + static_cast<int64_t>(i) % 40;
  expect_as_on_the_cpu(Training{.sizes = sizes, .steps = 1});
}

TEST(CudaAdamW, SumsLongTensorsInTheCpusOrder) {
  expect_as_on_the_cpu(Training{.sizes = {20000, 37000, 16384, 5000, 4500}, .steps = 1});
}

TEST(CudaAdamW, SumsSquaresBeyondFp32) {
  for (const DeviceType device : {DeviceType::kCpu, DeviceType::kCuda}) {
    constexpr int64_t kCount = optim::kNormTile + 5;
    const TestContext context(device);
    const ScratchMatrix values = make_matrix(context, DType::kBF16, 1, kCount);
    for (int64_t i = 0; i < kCount; ++i) values.store(0, i, 0x1p127F);
    const std::array gradients = {optim::Gradient{{values.data, values.dtype}, nullptr, kCount}};
    const ScratchMatrix total = zeros(context, 8);
    optim::add_squared_norm(context, gradients, 1.0, as<double>(total));
    synchronize();
    EXPECT_EQ(*as<double>(total), kCount * 0x1p254);
  }
}

TEST(CudaAdamW, SkipsAStepWithANan) {
  const Training training{.sizes = {300, 40}, .poisoned = true};
  expect_as_on_the_cpu(training);
  const Results results = training(TestContext(DeviceType::kCuda));
  EXPECT_EQ(as<optim::SkipCounts>(results[1])->in_a_row, 2);
  EXPECT_EQ(*as<int64_t>(results[4]), 0);
}

TEST(CudaAdamW, RecodesMomentsAsTheCpuDoes) {
  constexpr int64_t kCount = 2101;
  for (const States states : optim::kAllStates) {
    expect_as_on_the_cpu([&](const Context& context) {
      const ScratchMatrix values = spread_values(context, DType::kF32, 3 * kCount, 0);
      for (int64_t i = kCount; i < 3 * kCount; ++i) values.store(0, i, std::abs(values.load(0, i)));
      const ScratchMatrix moments = zeros(context, state_bytes(states, kCount, true));
      const optim::MomentValues both{moments.data, as<float>(values), kCount, true};
      optim::encode_moments(context, states, both);
      optim::decode_moments(context, states, both);
      return Results{moments, values};
    });
  }
}

TEST(CudaAdamW, AccumulatesGradientsAsTheCpuDoes) {
  for (const int64_t count : {0, 17, 9001}) {
    expect_as_on_the_cpu([&](const Context& context) {
      const ScratchMatrix sum = make_matrix(context, DType::kF16, 1, count);
      const ScratchMatrix scale = make_matrix(context, DType::kF32, 1, 1);
      unsigned seed = 1;
      for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF16}) {
        const ScratchMatrix addend = spread_values(context, dtype, count, seed);
        if (count > 0) addend.store(0, seed, float_of(kInfinityBits));
        optim::accumulate(context, {.data = as<F16>(sum),
                                    .scale = as<float>(scale),
                                    .addend = {addend.data, dtype},
                                    .count = count,
                                    .alpha = 3.0F * static_cast<float>(seed),
                                    .overwrite = seed == 1});
        synchronize();
        ++seed;
      }
      return Results{sum, scale};
    });
  }
}

}  // namespace
}  // namespace ottava::harness
