// Packed weights: each element is its FP8 code and a byte of remainder.
//
// The remainder counts 256ths of the gap between two codes, so E4M3 keeps 12 significant bits in
// the two bytes that bf16 would take. The codes are those that a cast would give under a
// power-of-two scale, so a GEMM takes them as they are. Unpacking to fp32 and packing again
// restores every bit.
#pragma once

#include "ottava/optim/adamw.h"
#include "ottava/quantized.h"

namespace ottava {

/// A view of a packed weight. All-zero memory is a weight of zeros.
struct Packed {
  Quantized operand;               ///< in the operand layout; its scales are powers of two
  uint8_t* remainder = nullptr;    ///< row-major without padding; null stands for zeros
  Dither dither{Dither::kNarrow};  ///< never off, and the same for as long as the bytes are

  [[nodiscard]] OTTAVA_INLINE int64_t count() const {
    return operand.codes.rows * operand.codes.cols;
  }
};

/// Which consecutive elements of a packed weight to read.
struct Reading {
  int64_t first = 0;
  int64_t count = 0;
  const uint32_t* key = nullptr;  ///< rounds a 16-bit result stochastically; see `pack`
};

/// Rounds contiguous `values` into `out`, whose padding must be zero. It rounds to nearest, or
/// stochastically if there is a `key` on the device to draw the noise from.
void pack(const Context& context, optim::Dense values, const Packed& out,
          const uint32_t* key = nullptr);

/// Writes contiguous values: exactly in fp32, and in the 16-bit dtypes rounded as `pack` rounds.
void unpack(const Context& context, const Packed& input, optim::Dense values, Reading reading);

/// Writes the operand of the transpose: the same codes if blocks are square, else a new cast.
void transpose(const Context& context, const Packed& input, const CastSpec& spec,
               const Quantized& out);

/// optim::update for packed weights, each with a remainder. It leaves the next step's codes.
void update(const Context& context, std::span<const optim::Update<Packed>> updates,
            const optim::Settings& settings);

}  // namespace ottava
