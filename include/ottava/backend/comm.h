// The job behind scaled_fp16.h, under the rules of jobs.h.
#pragma once

#include "ottava/scaled_fp16.h"

namespace ottava {

/// A block's scale is its exponent times `room`. Encoding divides by it, and decoding multiplies by
/// it and by `factor`. Both work in fp32 and round once.
struct ScaledFp16Job {
  static constexpr const char* kName = "scaled fp16";
  Matrix from;       ///< fp32, bf16 or fp16; not empty; contiguous rows
  Matrix to;         ///< likewise, and of the same shape
  Matrix exponents;  ///< any strides
  float room = 1;    ///< a power of two, so that the scale's reciprocal is exact
  bool decode = false;
  float factor = 1;  ///< for decoding
};

}  // namespace ottava
