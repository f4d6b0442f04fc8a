// Values that ranks sum as scaled fp16: two bytes an element, and no overflow.
//
// Each rank proposes exponents, the caller takes the largest of the ranks' bytes, and each rank
// encodes under those. The caller sums the fp16 values and decodes the sum. All rows are
// contiguous.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// This many elements of a row share one E8M0 exponent.
inline constexpr int64_t kScaledFp16Block = 1024;

void propose_exponents(const Context& context, const Matrix& values, const Matrix& exponents);

/// Writes fp16 values into `scaled`, small enough that a sum of `terms` of them cannot overflow.
void encode_scaled_fp16(const Context& context, const Matrix& values, const Matrix& exponents,
                        int64_t terms, const Matrix& scaled);

/// The reverse, times a `factor` that could underflow if it were applied in fp16.
void decode_scaled_fp16(const Context& context, const Matrix& scaled, const Matrix& exponents,
                        int64_t terms, float factor, const Matrix& values);

}  // namespace ottava
