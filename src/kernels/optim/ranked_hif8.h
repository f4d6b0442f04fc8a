// The values of HiF8 up to 15, stored as a sign and their rank among those values.
//
// HiF8's own codes take several times as long to make and read. A rank is piecewise linear in the
// fp32 bit pattern, and steeper with each bit of mantissa, so it is the highest of four lines.
//
//   ranks     values          in each binade
//   1 to 7    2^-22 and up    1
//   8 to 23   2^-15 and up    2
//   24 to 39  2^-7 and up     4
//   40 to 95  2^-3 to 15      8
#pragma once

#include "kernels/optim/rounding.h"

namespace ottava::optim {

struct RankedHiF8 {
  static constexpr float kValueTarget = HiF8::kValueTarget;
  static constexpr float kLowest = 0x1p-22F;
  static constexpr uint32_t kOrigin = power_of_two_bits(-23);  // stands for zero, at rank 0
  static constexpr int kFractionBits = 20;

  /// The rank of a magnitude within range, with kFractionBits after the point.
  OTTAVA_INLINE static uint32_t position(float magnitude) {
    // Spreads zero to kLowest evenly over the binade under kLowest.
    const uint32_t bits = larger(bits_of(magnitude), bits_of(0.5F * (magnitude + kLowest)));
    const auto distance = static_cast<int32_t>(bits - kOrigin);
    return larger(
        larger(distance >> 3, (distance >> 2) - (8 << kFractionBits)),
        larger((distance >> 1) - (40 << kFractionBits), distance - (120 << kFractionBits)));
  }

  OTTAVA_INLINE static float magnitude_at(uint32_t rank) {
    const uint32_t distance =
        smaller(smaller(8 * rank, 4 * (rank + 8)), smaller(2 * (rank + 40), rank + 120));
    return float_of(rank == 0 ? 0 : kOrigin + (distance << kFractionBits));
  }

  OTTAVA_INLINE static uint32_t with_sign(uint32_t rank, uint32_t sign) { return rank | sign; }

  OTTAVA_INLINE static float decode(uint32_t code) {
    return float_of(bits_of(magnitude_at(code & 0x7F)) | ((code << 24) & kSignBit));
  }
};

OTTAVA_INLINE Rounded round_magnitude(RankedHiF8 /*format*/, float magnitude, uint32_t noise) {
  constexpr int kBits = RankedHiF8::kFractionBits;
  const uint32_t rank = (RankedHiF8::position(magnitude) + (noise >> (32 - kBits))) >> kBits;
  return {rank, RankedHiF8::magnitude_at(rank)};
}

}  // namespace ottava::optim
