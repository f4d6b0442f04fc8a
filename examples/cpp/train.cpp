// Trains a two-layer network with FP8 GEMMs and 8-bit AdamW, without Python or PyTorch.
//
//   train [RECIPE]
#include <ottava/audit.h>
#include <ottava/host.h>
#include <ottava/linear.h>
#include <ottava/optim/adamw.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

namespace {

using ottava::Context;
using ottava::DType;
using ottava::Matrix;
using ottava::Recipe;
using ottava::ScratchMatrix;
namespace optim = ottava::optim;

constexpr int64_t kTokens = 100;
constexpr int64_t kInputs = 24;
constexpr int64_t kHidden = 160;
constexpr int64_t kOutputs = 8;
constexpr int kSteps = 400;

std::span<float> values(const Matrix& matrix) {
  return {matrix.at<float>(0, 0), static_cast<size_t>(matrix.rows * matrix.cols)};
}

ScratchMatrix zeros(const Context& context, int64_t rows, int64_t cols, DType dtype = DType::kF32) {
  ScratchMatrix matrix(context, dtype, rows, cols);
  std::memset(matrix.data, 0, rows * cols * ottava::size_of(dtype));
  return matrix;
}

void randomise(const Matrix& matrix, float deviation, std::mt19937& engine) {
  std::normal_distribution<float> gaussian(0.0F, deviation);
  for (float& value : values(matrix)) value = gaussian(engine);
}

struct Parameter {
  Parameter(const Context& context, int64_t rows, int64_t cols)
      : value(zeros(context, rows, cols)),
        grad(zeros(context, rows, cols)),
        moments(zeros(context, 1, optim::state_bytes(optim::States::kFp8, rows * cols, false),
                      DType::kByte)) {}

  ScratchMatrix value;
  ScratchMatrix grad;
  ScratchMatrix moments;  // about two bytes a value
  int64_t step = 0;
};

// The library's calls take views and own nothing, so a layer holds what must outlive a call.
class Layer {
 public:
  Layer(const Context& context, const Recipe& recipe, int64_t in, int64_t out)
      : weight(context, out, in),
        bias(context, 1, out),
        context_(context),
        recipe_(recipe),
        state_(
            zeros(context, ottava::kRoleCount, ottava::History::kEntries + recipe.history.length)),
        saved_amax_(ottava::saved_amax_count(recipe, false)) {}

  ScratchMatrix forward(const ScratchMatrix& x) {
    ScratchMatrix y(context_, DType::kF32, x.rows, weight.value.rows);
    if (recipe_.input && ottava::saves_fp8_input(recipe_)) {
      saved_input_ = {context_, x.cols, x.rows, *recipe_.input};
    } else {
      input_ = x;
    }
    ottava::linear_forward(context_, recipe_,
                           {.input = x,
                            .weight = weight.value,
                            .bias = bias.value,
                            .output = y,
                            .state = state_,
                            .saved_input = saved_input_,
                            .saved_amax = saved_amax_});
    return y;
  }

  // Leaves the parameters' gradients in them. `dx` may be absent.
  void backward(const Matrix& dy, const Matrix& dx) {
    const ottava::Operand input_t = input_ ? ottava::Operand(input_.t()) : saved_input_;
    ottava::linear_backward(context_, recipe_,
                            {.grad_output = dy,

                             .state = state_,
                             .saved_amax = saved_amax_,
                             .dgrad = {weight.value.t(), dx},
                             .wgrad = {input_t, weight.grad},
                             .grad_bias = bias.grad});
  }

  void advance_scales() {
    if (!recipe_.is_delayed()) return;
    std::vector<ottava::History> histories;
    for (const ottava::Role role : {ottava::kInput, ottava::kWeight, ottava::kGradOutput}) {
      histories.push_back({ottava::history_state(recipe_, state_, role), recipe_.history});
    }
    ottava::advance_histories(context_, histories);
  }

  Parameter weight;
  Parameter bias;

 private:
  const Context& context_;
  Recipe recipe_;
  ScratchMatrix state_;
  std::vector<float> saved_amax_;
  ottava::ScratchOperand saved_input_;
  ScratchMatrix input_;
};

void adamw_step(const Context& context, std::span<Parameter* const> parameters, double lr) {
  std::vector<optim::Gradient> gradients;
  std::vector<optim::Update<optim::Dense>> updates;
  for (Parameter* parameter : parameters) {
    const Matrix& grad = parameter->grad;
    gradients.push_back({.values = {grad.data, grad.dtype}, .count = grad.rows * grad.cols});
    updates.push_back({{parameter->value.data, parameter->value.dtype},
                       {.gradient = gradients.back(),
                        .moments = parameter->moments.data,
                        .step = &parameter->step}});
  }
  double squared_norm = 0.0;
  optim::StepStatus status;
  optim::add_squared_norm(context, gradients, 1.0, &squared_norm);
  optim::compute_step_status(context,
                             {.squared_norm = &squared_norm, .max_norm = 1.0, .status = &status});
  optim::update<optim::Dense>(context, updates, {.lr = lr, .status = &status});
}

// The mean squared error from a fixed function of x. Replaces y with its gradient.
double loss_and_gradient(const Matrix& x, const Matrix& y) {
  const auto count = static_cast<float>(y.rows * y.cols);
  double loss = 0.0;
  for (int64_t row = 0; row < y.rows; ++row) {
    for (int64_t col = 0; col < y.cols; ++col) {
      const float target = std::abs(x.load(row, col)) - x.load(row, col + kOutputs);
      const float error = y.load(row, col) - target;
      loss += error * error / count;
      y.store(row, col, 2 * error / count);
    }
  }
  return loss;
}

bool train(const char* recipe_name) {
  ottava::HostContext context;
  const Recipe recipe = ottava::resolve(context, ottava::parse_recipe(recipe_name));
  std::mt19937 engine;
  Layer first(context, recipe, kInputs, kHidden);
  Layer second(context, recipe, kHidden, kOutputs);
  randomise(first.weight.value, 0.1F, engine);
  randomise(second.weight.value, 0.1F, engine);
  const std::array parameters = {&first.weight, &first.bias, &second.weight, &second.bias};

  ottava::Audit audit;
  std::vector<double> losses;
  for (int step = 0; step < kSteps; ++step) {
    context.observer = step < 5 ? &audit : nullptr;  // checks the first steps' arithmetic

    const ScratchMatrix x(context, DType::kF32, kTokens, kInputs);
    randomise(x, 1.0F, engine);
    const ScratchMatrix hidden = first.forward(x);
    for (float& value : values(hidden)) value = std::max(value, 0.0F);
    const ScratchMatrix y = second.forward(hidden);
    losses.push_back(loss_and_gradient(x, y));

    const ScratchMatrix grad_hidden(context, DType::kF32, kTokens, kHidden);
    second.backward(y, grad_hidden);
    for (size_t i = 0; i < values(hidden).size(); ++i) {
      if (values(hidden)[i] == 0.0F) values(grad_hidden)[i] = 0.0F;
    }
    first.backward(grad_hidden, {});

    adamw_step(context, parameters, 1e-2 * (kSteps - step) / kSteps);
    first.advance_scales();
    second.advance_scales();
    if (step % 100 == 0 || step == kSteps - 1) {
      std::cout << "step " << step + 1 << ", loss " << losses.back() << '\n';
    }
  }
  const std::string fault = audit.take_fault().text;
  std::cout << (fault.empty() ? "The checked steps matched the reference." : fault) << '\n';
  return fault.empty() && losses.back() < losses.front() / 100;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return train(argc > 1 ? argv[1] : "tensorwise") ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
