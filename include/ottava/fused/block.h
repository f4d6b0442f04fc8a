// Layers that run together: an input is cast once, amaxes come from the kernels that produce the
// values, and backward recomputes the output of a norm or a gate instead of keeping it.
#pragma once

#include <optional>
#include <span>

#include "ottava/fused/activation.h"
#include "ottava/fused/norm.h"
#include "ottava/linear.h"

namespace ottava::fused {

/// Whether the kernel that produces a tensor should measure its amax, or each row's, for this cast.
/// That spares the cast one read of the tensor.
bool wants_amax(const std::optional<CastSpec>& spec);

/// What backward has of the input X that some layers share.
struct SavedInput {
  Operand input_t;  ///< X^T, cast or not; with a norm, the transpose of the norm's input
  std::optional<Norm> norm;
  DType dtype = DType::kF32;  ///< of the norm's output
};

/// The backward pass of layers that share an input, after linear_forward on them. Their wgrad
/// takes its operand from `saved`, and their dX is summed into the first one's `dgrad.out`.
void projections_backward(const Context& context, const Recipe& recipe,
                          std::span<const LinearBackward> layers, const SavedInput& saved);

/// hidden = activation(gate) * up, where `projected` holds the gate's columns and then up's.
/// Results have contiguous rows, and all matrices one dtype.
void gate_forward(const Context& context, Activation activation, const Matrix& projected,
                  const Matrix& hidden);

void gate_backward(const Context& context, Activation activation, const Matrix& projected,
                   const Matrix& grad_hidden, const Matrix& grad_projected);

/// down(activation(gate(X)) * up(X)). `layers` are gate, up and down; or one layer whose outputs
/// are gate's and then up's, and down. Down's `input` is made here. Backward needs the others'
/// outputs.
void gated_mlp_forward(const Context& context, const Recipe& recipe, Activation activation,
                       std::span<const LinearForward> layers);

/// Only down has a `grad_output`; `projected` holds the other layers' outputs.
void gated_mlp_backward(const Context& context, const Recipe& recipe, Activation activation,
                        std::span<const LinearBackward> layers, std::span<const Matrix> projected,
                        const SavedInput& saved);

}  // namespace ottava::fused
