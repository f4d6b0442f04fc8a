// Values that ranks sum as scaled fp16: two bytes an element, and no overflow.
//
// Each rank proposes exponents, the caller takes the largest of the ranks' bytes, and each rank
// encodes under those. The caller sums the halves and decodes them. All rows are contiguous.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// This many elements of a row share one E8M0 exponent.
inline constexpr int64_t kHalvesBlock = 1024;

void propose_exponents(const Context& context, const Matrix& values, const Matrix& exponents);

/// Leaves room in the fp16 `halves` for a sum of `terms` of them.
void encode_scaled_fp16(const Context& context, const Matrix& values, const Matrix& exponents,
                        int64_t terms, const Matrix& halves);

/// The reverse, times a `factor` that could underflow if it were applied in fp16.
void decode_scaled_fp16(const Context& context, const Matrix& halves, const Matrix& exponents,
                        int64_t terms, float factor, const Matrix& values);

/// to = from * multiplier(its block's exponent), in fp32 and rounded once.
struct HalvesJob {
  static constexpr const char* kName = "scale halves";
  Matrix from;       ///< fp32, bf16 or fp16; not empty; contiguous rows
  Matrix to;         ///< likewise, and of the same shape
  Matrix exponents;  ///< any strides
  float room = 1;    ///< a power of two, so that the scale's reciprocal is exact
  bool decode = false;
  float factor = 1;  ///< for decoding

  [[nodiscard]] OTTAVA_INLINE float multiplier(E8M0 exponent) const {
    const float scale = to_float(exponent) * room;
    return decode ? scale * factor : 1.0F / scale;
  }
};

}  // namespace ottava
