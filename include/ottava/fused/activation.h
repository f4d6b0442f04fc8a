// The activation of a gated MLP.
#pragma once

namespace ottava::fused {

/// f(x) = x * sigmoid(linear * x + cubic * x^3), applied as hidden = f(gate) * up.
struct Activation {
  float linear = 1.0F;
  float cubic = 0.0F;
};

inline constexpr Activation kSilu{1.0F, 0.0F};
/// GELU's tanh approximation, since (1 + tanh z) / 2 = sigmoid(2z).
inline constexpr Activation kGeluTanh{1.59576912F, 1.59576912F * 0.044715F};

}  // namespace ottava::fused
