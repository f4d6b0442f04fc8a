// IEEE square roots and reciprocals. A GPU's own take a branch each, for inputs that AdamW never
// has; these are the same instructions without it, and so give the same bits.
#pragma once

#include <cmath>

#include "ottava/bits.h"

namespace ottava::optim {

/// The square root of a finite value that is not negative.
OTTAVA_INLINE float square_root(float value) {
#if defined(__CUDA_ARCH__)
  const bool tiny = value < 0x1p-64F;  // its residual would underflow
  if (tiny) value *= 0x1p64F;
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value + 0x1p-126F));
  const float guess = value * inverse;
  const float root = fmaf(fmaf(-guess, guess, value), 0.5F * inverse, guess);
  return tiny ? root * 0x1p-32F : root;
#else
  return sqrtf(value);
#endif
}

/// The reciprocal of a value from 2^-125 to 2^125.
OTTAVA_INLINE float reciprocal(float value) {
#if defined(__CUDA_ARCH__)
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-value, guess, 1.0F), guess);
#else
  return 1.0F / value;
#endif
}

}  // namespace ottava::optim
