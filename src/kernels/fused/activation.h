// The gate of a feed-forward network, in operations that every device rounds alike.
#pragma once

#include <cmath>

#include "ottava/bits.h"
#include "ottava/fused/activation.h"

namespace ottava::fused {

/// 1 / value, for values from 1 to 2^64, within a unit in the last place. On a GPU an IEEE division
/// takes twice the instructions and a branch, which would keep the gate from the speed of memory.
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

/// The sigmoid that multiplies the gate.
OTTAVA_INLINE float gate_opening(const Activation& activation, float gate) {
  return sigmoid(gate * fmaf(activation.cubic * gate, gate, activation.linear));
}

OTTAVA_INLINE float gate_value(const Activation& activation, float gate, float up) {
  return gate * gate_opening(activation, gate) * up;
}

struct GateGradients {
  float hidden;  ///< the forward value, which wgrad needs again
  float gate;
  float up;
};

OTTAVA_INLINE GateGradients gate_gradients(const Activation& activation, float gate, float up,
                                           float grad_hidden) {
  const float open = gate_opening(activation, gate);
  const float value = gate * open;
  const float inner_slope = fmaf(3.0F * activation.cubic * gate, gate, activation.linear);
  const float slope = fmaf(value * (1.0F - open), inner_slope, open);
  return {value * up, grad_hidden * up * slope, grad_hidden * value};
}

}  // namespace ottava::fused
