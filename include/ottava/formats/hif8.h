// HiF8 (arXiv 2409.16626): a tapered format, whose prefix gives the exponent's width.
//
//   prefix  |exponent|  bits after the prefix
//   11      8 to 15     exponent sign, 3 of exponent, 1 of mantissa
//   10      4 to 7      exponent sign, 2 of exponent, 2 of mantissa
//   01      2, 3        exponent sign, 1 of exponent, 3 of mantissa
//   001     1           exponent sign, 3 of mantissa
//   0001    0           3 of mantissa
//   0000                M, for the value 2^(M - 23); M = 0 is zero, or NaN if signed
#pragma once

#include "ottava/bits.h"

namespace ottava {

struct HiF8 {
  static constexpr const char* kName = "hif8";
  static constexpr float kLargest = 32768.0F;
  static constexpr float kValueTarget = 15.0F;      // the top of the 3-bit mantissa range
  static constexpr float kGradientTarget = 224.0F;  // the top of the 2-bit one

  /// How many of fp32's mantissa bits are dropped at an exponent of this absolute value.
  OTTAVA_INLINE static uint32_t dropped_bits(int32_t distance) {
    return 20 + (distance > 3 ? 1 : 0) + (distance > 7 ? 1 : 0) + (distance > 15 ? 1 : 0);
  }

  /// The code nearest to a magnitude within range, ties away from zero.
  OTTAVA_INLINE static uint32_t encode_magnitude(float magnitude) {
    const uint32_t bits = larger(bits_of(magnitude), power_of_two_bits(-22));
    const int32_t unrounded = static_cast<int32_t>(bits >> 23) - 127;
    const uint32_t step = dropped_bits(larger(unrounded, -unrounded));
    const uint32_t rounded = ((bits >> (step - 1)) + 1) >> 1 << step;

    const int32_t exponent = static_cast<int32_t>(rounded >> 23) - 127;
    const int32_t distance = larger(exponent, -exponent);
    const uint32_t negative = exponent < 0 ? 0x10 : 0;
    // Distance and mantissa side by side; under the leading one they are the code's low bits.
    const uint32_t fields = (static_cast<uint32_t>(distance) << 23) | (rounded & kMantissaMask);
    const uint32_t dropped = dropped_bits(distance);
    const uint32_t low = (fields >> dropped) & 0x0F;
    const uint32_t wide = ((dropped - 19) << 5) | negative | low;
    const uint32_t narrow = (low + 8) | (negative >> 1);
    const uint32_t normal = distance > 1 ? wide : narrow;
    const uint32_t code = distance > 15 ? static_cast<uint32_t>(exponent + 23) : normal;
    return bits_of(magnitude) < power_of_two_bits(-23) ? 0 : code;
  }

  OTTAVA_INLINE static uint32_t non_finite_code(uint32_t magnitude) {
    return magnitude == kInfinityBits ? 0x6F : 0x80;
  }

  OTTAVA_INLINE static uint32_t with_sign(uint32_t code, uint32_t sign) {
    return code == 0 ? 0 : code | sign;
  }

  OTTAVA_INLINE static float decode(uint32_t code) {
    const uint32_t body = code & 0x7F;
    const uint32_t prefix = body >> 5;
    const uint32_t wide = ((body & 0x0F) | 0x10) << (19 + prefix);
    const uint32_t narrow = ((body & 0x07) | ((body & 0x10) >> 1)) << 20;
    const uint32_t fields = prefix != 0 ? wide : narrow;
    const uint32_t negative = body & (prefix != 0 ? 0x10 : 0x08);
    const uint32_t distance = fields & ~kMantissaMask;
    const uint32_t normal = power_of_two_bits(0) + (negative != 0 ? fields - 2 * distance : fields);

    uint32_t magnitude = body < 8 ? power_of_two_bits(static_cast<int>(body) - 23) : normal;
    magnitude = body == 0x6F ? kInfinityBits : magnitude;
    magnitude = body == 0 ? (code == 0 ? 0 : kNanBits) : magnitude;
    return float_of(magnitude | ((code << 24) & kSignBit));
  }
};

}  // namespace ottava
