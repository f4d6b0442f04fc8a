// The gate of a feed-forward network, in operations that every device rounds alike.
#pragma once

#include <cmath>

#include "ottava/bits.h"

namespace ottava::fused {

/// For values from 1 to 2^64, within a unit in the last place. On a GPU an IEEE division takes
/// twice the instructions and a branch, which would keep the gate from the speed of memory.
OTTAVA_INLINE float reciprocal(float value) {
  const float guess = float_of(0x7EF311C7U - bits_of(value));  // within about 5%
  const float error = fmaf(-value, guess, 1.0F);
  const float close = fmaf(guess, fmaf(error, error, error), guess);
  return fmaf(close, fmaf(-value, close, 1.0F), close);
}

/// 1 / (1 + e^-z), to a few units in the last place. Zero from -44 down, so never subnormal.
OTTAVA_INLINE float sigmoid(float z) {
  constexpr float kLimit = 64.0F;
  constexpr float kRounder = 12582912.0F;  // adding 1.5 * 2^23 leaves an integer in the low bits
  const float exponent = z * -1.44269504F;
  const float bounded = smaller(larger(exponent, -kLimit), kLimit);
  const float whole = bounded + kRounder;
  const float part = bounded - (whole - kRounder);
  float power = 1.54035304e-4F;  // Taylor's series of 2^part
  power = fmaf(power, part, 1.33335581e-3F);
  power = fmaf(power, part, 9.61812911e-3F);
  power = fmaf(power, part, 5.55041087e-2F);
  power = fmaf(power, part, 2.40226507e-1F);
  power = fmaf(power, part, 6.93147181e-1F);
  power = fmaf(power, part, 1.0F);
  const float result = reciprocal(1.0F + float_of(bits_of(power) + (bits_of(whole) << 23)));
  return exponent < kLimit ? result : 0.0F;
}

/// f(x) = x * sigmoid(linear * x + cubic * x^3), applied as hidden = f(gate) * up.
struct Activation {
  float linear = 1.0F;
  float cubic = 0.0F;

  struct Gradients {
    float hidden;  ///< the forward value
    float gate;
    float up;
  };

  [[nodiscard]] OTTAVA_INLINE float forward(float gate, float up) const {
    return gate * opening(gate) * up;
  }

  [[nodiscard]] OTTAVA_INLINE Gradients backward(float gate, float up, float grad_hidden) const {
    const float open = opening(gate);
    const float value = gate * open;
    const float inner_slope = fmaf(3.0F * cubic * gate, gate, linear);
    const float slope = fmaf(value * (1.0F - open), inner_slope, open);
    return {value * up, grad_hidden * up * slope, grad_hidden * value};
  }

  [[nodiscard]] OTTAVA_INLINE float opening(float gate) const {
    return sigmoid(gate * fmaf(cubic * gate, gate, linear));
  }
};

inline constexpr Activation kSilu{1.0F, 0.0F};
/// GELU's tanh form, since (1 + tanh z) / 2 = sigmoid(2z).
inline constexpr Activation kGeluTanh{1.59576912F, 1.59576912F * 0.044715F};

}  // namespace ottava::fused
