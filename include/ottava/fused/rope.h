// RoPE as Llama has it: channel i of a head rotates together with channel i + size / 2.
#pragma once

#include "ottava/context.h"

namespace ottava::fused {

/// out = input * cos + (-second half, first half) * sin, in fp32 and rounded once; or with
/// `backward`, the gradient of that. `input` has a row for each token, with its heads side by side.
/// `cos` and `sin` have a row of one head's size for each position, and token t takes row
/// t % cos.rows. All matrices have one dtype, and `out` is row-major.
void rope(const Context& context, const Matrix& input, const Matrix& cos, const Matrix& sin,
          const Matrix& out, bool backward = false);

}  // namespace ottava::fused
