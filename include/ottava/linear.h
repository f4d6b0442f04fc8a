// A linear layer: Y = X W^T + b, dX = dY W, dW = dY^T X.
#pragma once

#include <span>

#include "ottava/cast.h"
#include "ottava/matmul.h"
#include "ottava/recipe.h"

namespace ottava {

/// How many floats forward leaves for backward: X's amax if it is delayed, then W's if the layer
/// casts W itself under one measured scale, which spares backward a read of W.
int64_t saved_amax_count(const Recipe& recipe, bool weight_is_cast);

/// Stands in for `matmul` in a layer that needs the same casts but another product; see grouped.h.
using Multiply = std::function<void(const Operand& a, const Operand& b, const Matrix& out,
                                    const ProductOptions& options)>;

struct LinearForward {
  Matrix input;    ///< X[tokens, in]
  Operand weight;  ///< W[out, in], in high precision or already cast
  Matrix bias;     ///< one row, or absent
  Matrix output;   ///< Y[tokens, out]; its dtype is the precision of the layer
  Matrix state;    ///< for a delayed recipe; only read, so that recomputation changes nothing
  /// Receives X^T[in, tokens] for dW. Absent if no dW follows, or unless saves_fp8_input.
  Quantized saved_input;
  std::span<float> saved_amax;  ///< on the device; may be empty if no backward follows
  Multiply product;             ///< absent for `matmul`
  /// The amax of each block of X, if its producer took them; spares a read of X.
  Matrix input_amax;
  /// If present, X's producer has cast it, with input_options, and `input` needs no data.
  Quantized cast_input;
  size_t index = 0;  ///< tells an Observer which of several layers this is
};

struct LinearBackward {
  Matrix grad_output;  ///< dY[tokens, out]
  Operand input_t;     ///< X^T[in, tokens]: forward's saved_input, or else X transposed
  Operand weight_t;    ///< W^T[in, out], in high precision or already cast
  Matrix state;        ///< for a delayed recipe; records this pass's amaxes
  std::span<float> saved_amax;
  /// The results. Each may be absent, and then so may the operand that only it needs.
  Matrix grad_input;
  Matrix grad_weight;
  Matrix grad_bias;
  bool accumulate_grad_input = false;
  bool accumulate_grad_weight = false;
  Multiply grad_input_product;  ///< each absent for `matmul`
  Multiply grad_weight_product;
  /// The amax of each block of dY and of dY^T, if its producer took them; spares a read of dY.
  Matrix grad_output_amax;
  Matrix grad_output_amax_t;
  /// If either is present, dY's producer has cast it, with grad_output_options: for dX, and as
  /// dY^T for dW. Never with a bias gradient.
  Quantized cast_grad_output;
  Quantized cast_grad_output_t;
  size_t index = 0;  ///< as in forward
};

/// Whether dW takes X in FP8. If not, the caller keeps X itself for backward.
bool saves_fp8_input(const Recipe& recipe);

/// How a layer casts its X and its dY.
CastOptions input_options(const Recipe& recipe, const LinearForward& layer);
CastOptions grad_output_options(const Recipe& recipe, const LinearBackward& layer);

/// Both run `recipe` as it is; see `resolve`.
void linear_forward(const Context& context, const Recipe& recipe, const LinearForward& layer);
void linear_backward(const Context& context, const Recipe& recipe, const LinearBackward& layer);

/// Layers that share the first one's input, which is cast and saved once, as the first says.
void linear_forward(const Context& context, const Recipe& recipe,
                    std::span<const LinearForward> layers);

/// linear_backward in two halves, for a caller that makes `input_t` between them. The first gives
/// dX and the bias gradient, and returns the cast dY^T, if there is one, for the second.
ScratchOperand linear_backward_input(const Context& context, const Recipe& recipe,
                                     const LinearBackward& layer);
void linear_backward_weight(const Context& context, const LinearBackward& layer,
                            const Quantized& grad_output_t);

/// Row `role` of a layer's delayed-scaling state, or null for a recipe without one.
float* history_state(const Recipe& recipe, const Matrix& state, Role role);

/// Ends a step of delayed scaling for any number of operands.
void advance_histories(const Context& context, std::span<const History> histories);

}  // namespace ottava
