#include <array>
#include <vector>

#include "harness/testing.h"
#include "ottava/backend/fused.h"
#include "ottava/backend/jobs.h"
#include "ottava/fused/block.h"
#include "ottava/fused/rope.h"
#include "ottava/observer.h"

namespace ottava::harness {
namespace {

using Results = std::vector<ScratchMatrix>;

constexpr std::array kDTypes = {DType::kBF16, DType::kF32, DType::kF16};

template <class Run>
void expect_same_on_both(const Run& run) {
  const Results actual = run(TestContext(DeviceType::kCuda));
  const Results expected = run(TestContext(DeviceType::kCpu));
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(same_bits(actual[i], expected[i])) << "result " << i;
  }
}

ScratchMatrix zeros(const Context& context, int64_t rows, int64_t cols) {
  ScratchMatrix matrix = make_matrix(context, DType::kF32, rows, cols);
  context.run(CopyJob{.to = matrix});
  return matrix;
}

TEST(CudaFused, NormMatchesTheCpu) {
  unsigned n = 0;
  for (const int64_t cols : {1, 100, 256, 257, 1000, 2049, 4096, 4104, 8200, 8201}) {
    for (const int kind : {0, 1, 2}) {  // mixed dtypes, misaligned too, and neither
      const Placement at = kind == 1 ? Placement{1, 3} : Placement{};
      SCOPED_TRACE(testing::Message() << cols << " columns, offset " << at.offset);
      const int64_t rows = cols <= 100 ? 133 : cols < 4000 ? 18 : 3;
      const DType in = kDTypes[++n % 4 % 3];
      const DType out = kind == 2 ? in : kDTypes[n / 3 % 3];
      expect_same_on_both([&](const Context& context) {
        const ScratchMatrix x = random_matrix(context, in, rows, cols, n, at);
        const ScratchMatrix dy = random_matrix(context, out, rows, cols, n + 1, at);
        const ScratchMatrix weight =
            random_matrix(context, kind == 2 ? in : kDTypes[n / 2 % 3], 1, cols, n + 2, at);
        if (n % 7 == 0) x.store(1, 0, float_of(kInfinityBits));
        const fused::Norm norm{n % 5 == 0 ? Matrix{} : Matrix(weight), 1e-5F,
                               n % 4 == 0 ? 1.0F : 0.0F};
        Results results = {make_matrix(context, out, rows, cols, at),
                           make_matrix(context, DType::kF32, n % 4 < 2 ? 1 : rows, 1),
                           make_matrix(context, in, rows, cols, at),
                           make_matrix(context, DType::kF32, ceil_div(rows, 16), cols)};
        fused::rms_norm(context, norm, x, results[0], results[1]);
        context.run(fused::NormBackwardJob{norm, x, dy, results[2], results[3]});
        return results;
      });
    }
  }
}

TEST(CudaFused, GateMatchesTheCpu) {
  unsigned n = 0;
  for (const auto& [rows, cols] : {std::pair<int64_t, int64_t>{1, 1}, {70, 264}, {9, 301}}) {
    for (const DType dtype : kDTypes) {
      for (const int mode : {0, 1, 2, 3, 4}) {  // forward twice, backward twice, no recomputation
        SCOPED_TRACE(testing::Message() << rows << " x " << cols << ", mode " << mode);
        const Placement at{++n % 3 == 0 ? 1 : 0, n % 2 * 8};
        expect_same_on_both([&, rows = rows, cols = cols](const Context& context) {
          const ScratchMatrix gate = random_matrix(context, dtype, rows, cols, n, at, 20.0F);
          const ScratchMatrix up = random_matrix(context, dtype, rows, cols, n + 1, at);
          if (n % 7 == 0) gate.store(0, 0, float_of(kNanBits));
          Results results;
          const auto measured = [&](bool with_amax) {
            fused::Measured result{
                results.emplace_back(random_matrix(context, dtype, rows, cols, n + 2, at))};
            if (!with_amax) return result;
            result.amax = results.emplace_back(zeros(context, mode % 2 == 0 ? 1 : rows, 1));
            if (mode % 2 == 1) result.column_amax = results.emplace_back(zeros(context, 1, cols));
            return result;
          };
          fused::GateJob job{n % 2 == 0 ? fused::kSilu : fused::kGeluTanh, gate, up,
                             measured(mode != 4)};
          if (mode >= 2) {
            job.grad_gate = measured(true);
            job.grad_up = measured(true);
            job.recompute = mode != 4;
          }
          context.run(job);
          return results;
        });
      }
    }
  }
}

TEST(CudaFused, RopeMatchesTheCpu) {
  unsigned n = 0;
  for (const int64_t size : {2, 20, 128, 600}) {
    for (const Placement at : {Placement{}, Placement{}, Placement{1, 3}}) {
      const DType dtype = kDTypes[++n % 5 % 3];
      expect_same_on_both([&](const Context& context) {
        const Results in = {random_matrix(context, dtype, 6, 9 * size, n, at),
                            random_matrix(context, dtype, 3, size, n + 1, at),
                            random_matrix(context, dtype, 3, size, n + 2, at)};
        Results results = {make_matrix(context, dtype, 6, 9 * size, at)};
        fused::rope(context, in[0], in[1], in[2], results[0], n % 2 == 0);
        synchronize();
        return results;
      });
    }
  }
}

Results gated_mlp(const Context& context, const Recipe& recipe) {
  constexpr int64_t kTokens = 19;
  constexpr int64_t kWidth = 24;
  constexpr int64_t kHidden = 40;
  const auto result = [&](int64_t rows, int64_t cols) {
    return make_matrix(context, DType::kF32, rows, cols);
  };
  const ScratchMatrix x = random_matrix(context, DType::kF32, kTokens, kWidth, 1);
  const ScratchMatrix dy = random_matrix(context, DType::kF32, kTokens, kWidth, 2);
  const ScratchMatrix gate_up = random_matrix(context, DType::kF32, 2 * kHidden, kWidth, 3);
  const ScratchMatrix down = random_matrix(context, DType::kF32, kWidth, kHidden, 4);
  const ScratchMatrix normalized = result(kTokens, kWidth);
  const ScratchMatrix projected = result(kTokens, 2 * kHidden);
  Results results = {result(kTokens, kWidth), result(kTokens, kWidth), result(2 * kHidden, kWidth),
                     result(kWidth, kHidden)};

  const fused::Norm norm{.epsilon = 1e-5F};
  fused::rms_norm(context, norm, x, normalized);
  const std::array forward = {
      LinearForward{.input = normalized, .weight = gate_up, .output = projected},
      LinearForward{.weight = down, .output = results[0]}};
  fused::gated_mlp_forward(context, recipe, fused::kSilu, forward);
  const std::array backward = {
      LinearBackward{.dgrad = {gate_up.t(), results[1]}, .wgrad = {.out = results[2]}},
      LinearBackward{.grad_output = dy, .dgrad = {down.t()}, .wgrad = {.out = results[3]}}};
  fused::gated_mlp_backward(context, recipe, fused::kSilu, backward,
                            std::array<Matrix, 1>{projected}, {x.t(), norm});
  return results;
}

TEST(CudaFused, AGatedMlpTracksTheCpu) {
  for (const char* name : {"tensorwise", "rowwise", "blockwise"}) {
    const Results actual = gated_mlp(TestContext(DeviceType::kCuda), parse_recipe(name));
    const Results expected = gated_mlp(TestContext(DeviceType::kCpu), parse_recipe(name));
    for (size_t i = 0; i < expected.size(); ++i) {
      // The last bits of one GEMM can change a few codes of the next.
      EXPECT_LT(relative_error(actual[i], expected[i]), 0.02) << name << ", result " << i;
    }
  }
}

// Has every cast made by the cast's own kernels, from the values that an observer is shown.
class PlainCasts : public Observer {
 public:
  void cast(const Context& context, const CastCall& call, const Work& /*work*/) override {
    TestContext unobserved(context.device_type());
    ottava::cast(unobserved, call.input, call.spec, call.out, call.out_t, call.options);
  }
  void matmul(const Context& /*context*/, const GemmCall& /*call*/, const Work& work) override {
    work();
  }
};

// Two steps, so that delayed scaling has a history in the second, which is multiplied by `drift`.
Results cast_gate(const Context& context, const Recipe& recipe, DType dtype, bool merged,
                  bool poisoned, float drift) {
  constexpr int64_t kTokens = 131;
  constexpr int64_t kWidth = 16;
  constexpr int64_t kHidden = 144;
  const size_t count = merged ? 2 : 3;
  const ScratchMatrix x = random_matrix(context, dtype, kTokens, kWidth, 1);
  const ScratchMatrix dy = random_matrix(context, dtype, kTokens, kWidth, 2);
  Results results = {make_matrix(context, dtype, kTokens, kWidth)};
  Results held;
  std::vector<LinearForward> forward;
  std::vector<LinearBackward> backward;
  std::vector<Matrix> projected;
  std::vector<History> histories;
  for (size_t i = 0; i < count; ++i) {
    const bool down = i + 1 == count;
    const int64_t in = down ? kHidden : kWidth;
    const int64_t out = down ? kWidth : kHidden * (merged ? 2 : 1);
    const Matrix weight =
        held.emplace_back(random_matrix(context, dtype, out, in, 3 + i, {}, 0.2F));
    const Matrix state = results.emplace_back(zeros(context, kRoleCount, History::kEntries + 16));
    const std::span amax(held.emplace_back(zeros(context, 1, 2)).at<float>(0, 0),
                         saved_amax_count(recipe, false));
    const Matrix y = results.emplace_back(make_matrix(context, dtype, kTokens, out));
    const Matrix dw = results.emplace_back(make_matrix(context, dtype, out, in));
    forward.push_back(
        {.input = x, .weight = weight, .output = y, .state = state, .saved_amax = amax});
    backward.push_back({.grad_output = dy,

                        .state = state,
                        .saved_amax = amax,
                        .dgrad = {weight.t(), down ? Matrix{} : results[0]},
                        .wgrad = {.out = dw}});
    if (!down) projected.push_back(y);
    for (const Role role : {kInput, kGradOutput})
      histories.push_back({state.at<float>(role, 0), {}});
  }
  for (int step = 0; step < 2; ++step) {
    fused::gated_mlp_forward(context, recipe, fused::kSilu, forward);
    synchronize();
    if (poisoned && step == 1) projected[0].store(5, 7, float_of(kInfinityBits));
    fused::gated_mlp_backward(context, recipe, fused::kSilu, backward, projected, {x.t()});
    if (step == 1) break;
    advance_histories(context, histories);
    synchronize();
    // Every other layer's, so that results of one kernel differ in whether they fit.
    for (size_t i = 0; i < histories.size(); ++i) {
      if (i / 2 % 2 == 0) histories[i].state[History::kBasis] *= drift;
    }
  }
  synchronize();
  return results;
}

TEST(CudaFused, AGateThatCastsGivesWhatAGateAndACastDo) {
  unsigned n = 0;
  for (const auto& [name, drift] : {std::pair{"tensorwise", 1.0F},
                                    {"delayed", 2.0F},
                                    {"delayed", 0.25F},
                                    {"e4m3/-1x-1/amax e4m3/-1x-1/amax e5m2/-1x-1/delayed", 1e6F}}) {
    for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF16, DType::kBF16}) {
      SCOPED_TRACE(testing::Message() << name << ", case " << ++n);
      const auto run = [&, recipe = parse_recipe(name), factor = drift](Observer* observer) {
        TestContext context(DeviceType::kCuda);
        context.observer = observer;
        return cast_gate(context, recipe, dtype, n % 2 == 0, n % 4 == 0, factor);
      };
      PlainCasts plain;
      const Results expected = run(&plain);
      const Results actual = run(nullptr);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(same_bits(actual[i], expected[i])) << "result " << i;
      }
    }
  }
}

}  // namespace
}  // namespace ottava::harness
