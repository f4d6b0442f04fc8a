// A whole layer on each kind of GPU agrees with the CPU, under every recipe.
#include "ottava/linear.h"

#include <array>

#include "harness/testing.h"
#include "ottava/backend/capabilities.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"

namespace ottava::harness {
namespace {

struct Layer {
  int64_t tokens;
  int64_t in;
  int64_t out;
  DType dtype;            // of activations
  DType parameter_dtype;  // another one, as under autocast
  Placement placement;
  bool accumulate = false;
};

// Y, dX, dW and the bias gradient.
std::array<ScratchMatrix, 4> train(const Context& context, const Recipe& recipe, const Layer& l) {
  const auto random = [&](DType dtype, int64_t rows, int64_t cols, unsigned seed) {
    return random_matrix(context, dtype, rows, cols, seed, l.placement);
  };
  const ScratchMatrix x = random(l.dtype, l.tokens, l.in, 1);
  const ScratchMatrix w = random_matrix(context, l.parameter_dtype, l.out, l.in, 2, {}, 0.1F);
  const ScratchMatrix bias = random(l.parameter_dtype, 1, l.out, 3);
  const ScratchMatrix dy = random(l.dtype, l.tokens, l.out, 4);
  // Blocks of unlike size, so that a scale read from the wrong place shows.
  for (const Matrix& matrix : {x, w, dy}) {
    matrix.store(matrix.rows - 1, 0, 40.0F * matrix.load(0, 0));
  }
  std::array results = {random(l.dtype, l.tokens, l.out, 5), random(l.dtype, l.tokens, l.in, 6),
                        random(l.parameter_dtype, l.out, l.in, 7),
                        random(l.parameter_dtype, 1, l.out, 8)};
  const ScratchMatrix state =
      make_matrix(context, DType::kF32, kRoleCount, History::kEntries + recipe.history.length);
  context.run(CopyJob{.to = state});
  const ScratchMatrix amaxes =
      make_matrix(context, DType::kF32, 1, saved_amax_count(recipe, false));
  const std::span<float> saved_amax(amaxes.at<float>(0, 0), amaxes.cols);
  ScratchOperand saved;
  if (recipe.input && saves_fp8_input(recipe)) saved = {context, l.in, l.tokens, *recipe.input};

  linear_forward(context, recipe,
                 {.input = x,
                  .weight = w,
                  .bias = bias,
                  .output = results[0],
                  .state = state,
                  .saved_input = saved,
                  .saved_amax = saved_amax});
  linear_backward(context, recipe,
                  {.grad_output = dy,

                   .state = state,
                   .saved_amax = saved_amax,
                   .dgrad = {w.t(), results[1], l.accumulate},
                   .wgrad = {saved ? Operand(saved) : Operand(x.t()), results[2], l.accumulate},
                   .grad_bias = results[3]});
  return results;
}

// Both sides multiply the same codes. They differ by the roundings of the result and of the bias,
// and on tensor cores by FP8 accumulation, which keeps about 14 bits at each step.
double tolerance(DType dtype) { return dtype == DType::kBF16 ? 4e-3 : 1e-3; }

void expect_cpu_results(const std::string& name, const Layer& layer,
                        std::initializer_list<Gpu> gpus = {Gpu::kHopper, Gpu::kAmpere}) {
  for (const Gpu gpu : gpus) {
    const TestContext context(DeviceType::kCuda, gpu);
    const Recipe recipe = resolve(context, parse_recipe(name));
    const auto actual = train(context, recipe, layer);
    const auto expected = train(TestContext(DeviceType::kCpu), recipe, layer);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LT(relative_error(actual[i], expected[i]), tolerance(actual[i].dtype))
          << name << " on GPU " << static_cast<int>(gpu) << ", result " << i;
    }
  }
}

TEST(CudaLinear, AlignedLayers) {
  for (const std::string& name : recipe_names()) {
    expect_cpu_results(name, {144, 160, 144, DType::kBF16, DType::kBF16});
  }
}

TEST(CudaLinear, RaggedLayersUnderAutocast) {
  for (const std::string& name : recipe_names()) {
    expect_cpu_results(name, {17, 140, 50, DType::kBF16, DType::kF32});
    expect_cpu_results(name, {1, 32, 16, DType::kF16, DType::kF32});
  }
}

TEST(CudaLinear, AccumulatesIntoAnyResult) {
  for (const std::string& name : recipe_names()) {
    expect_cpu_results(name, {32, 48, 16, DType::kF32, DType::kF32, {}, true});
    expect_cpu_results(name, {32, 48, 16, DType::kBF16, DType::kBF16, {1, 2}, true});
    expect_cpu_results(name, {19, 1, 1, DType::kF32, DType::kF32, {1, 0}, true});
  }
}

TEST(CudaLinear, MixedRecipes) {
  for (const char* text :
       {"e4m3/-1x-1/amax none e5m2/-1x-1/amax", "e4m3/128x128/amax e5m2/1x128/amax e4m3/1x128/amax",
        "e4m3/1x-1/pow2 e4m3/1x-1/pow2 e4m3/1x-1/pow2 high_precision_weight_grad=1"}) {
    expect_cpu_results(text, {130, 144, 32, DType::kF32, DType::kF32}, {Gpu::kHopper, Gpu::kAda});
  }
}

TEST(CudaLinear, TensorwiseOnAda) {
  expect_cpu_results("tensorwise", {20, 32, 48, DType::kF16, DType::kF16}, {Gpu::kAda});
}

// Each kernel, GEMM and memset asks for its stream once.
struct CountingContext : TestContext {
  using TestContext::TestContext;
  [[nodiscard]] void* stream() const override {
    ++launches;
    return nullptr;
  }
  mutable int launches = 0;
};

// A small layer's time on a GPU is that of the host's launches.
TEST(CudaLinear, QueuesNoMoreThanItMustOnHopper) {
  // At this size, two of mxfp8's clear the padding of the weight's scales.
  constexpr int kForStateAndBias = 2;
  for (const auto& [name, launches] :
       {std::pair{"tensorwise", 13}, {"delayed", 16}, {"rowwise", 15}, {"mxfp8", 9}}) {
    const CountingContext context(DeviceType::kCuda);
    if (capabilities(context).gemm_modes.size() < kHopperGemmModes.size()) GTEST_SKIP();
    train(context, resolve(context, parse_recipe(name)), {16, 32, 16, DType::kBF16, DType::kBF16});
    EXPECT_EQ(context.launches - kForStateAndBias, launches) << name;
  }
}

}  // namespace
}  // namespace ottava::harness
