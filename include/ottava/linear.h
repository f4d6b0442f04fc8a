// A linear layer: fprop is Y = X W^T + b, dgrad is dX = dY W, and wgrad is dW = dY^T X.
//
// Both passes are made of the steps in steps.h.
#pragma once

#include <span>

#include "ottava/steps.h"

namespace ottava {

struct LinearForward {
  CastSource input;  ///< X[tokens, in]
  Operand weight;    ///< W[out, in], in high precision or already cast
  Matrix bias;       ///< one row, or absent
  Matrix output;     ///< Y[tokens, out]; its dtype is the precision of the layer
  Matrix state;      ///< for a delayed recipe; only read, so that recomputation changes nothing
  /// Receives X^T[in, tokens] for wgrad. Absent if no wgrad follows, or unless saves_fp8_input.
  Quantized saved_input;
  std::span<float> saved_amax;  ///< on the device; may be empty if no backward follows
  GemmFunction gemm;            ///< replaces `matmul`, if present
  size_t index = 0;             ///< see LayerScope::index
};

/// dgrad or wgrad. It runs if it has somewhere to write.
struct GradientGemm {
  /// What dY is multiplied by. For dgrad, W^T[in, out] in high precision or already cast. For
  /// wgrad, X^T[in, tokens]: forward's saved_input, or else X transposed.
  Operand operand;
  Matrix out;               ///< receives dX or dW
  bool accumulate = false;  ///< add to what `out` holds
  GemmFunction gemm;        ///< replaces `matmul`, if present

  explicit operator bool() const { return static_cast<bool>(out); }
};

struct LinearBackward {
  CastSource grad_output;       ///< dY[tokens, out]
  Matrix state;                 ///< for a delayed recipe; records this pass's amaxes
  std::span<float> saved_amax;  ///< as forward left it
  GradientGemm dgrad;
  GradientGemm wgrad;
  Matrix grad_bias;  ///< may be absent, and must be if dY is already cast
  size_t index = 0;  ///< see LayerScope::index
};

/// How many floats forward leaves for backward: X's amax if it is delayed, then W's if the layer
/// casts W itself under one measured scale, which spares backward a read of W.
int64_t saved_amax_count(const Recipe& recipe, bool weight_is_cast);

/// Whether wgrad takes X in FP8. If not, the caller keeps X itself for backward.
bool saves_fp8_input(const Recipe& recipe);

/// Both passes run `recipe` as it is, so fit it to the device with `resolve` first.
void linear_forward(const Context& context, const Recipe& recipe, const LinearForward& layer);
void linear_backward(const Context& context, const Recipe& recipe, const LinearBackward& layer);

/// Layers that share the first one's input, which is cast and saved once, as the first says.
void linear_forward(const Context& context, const Recipe& recipe,
                    std::span<const LinearForward> layers);

/// Ends a step of delayed scaling for any number of tensors.
void advance_histories(const Context& context, std::span<const History> histories);

}  // namespace ottava
