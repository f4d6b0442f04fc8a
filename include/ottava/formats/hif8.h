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
  static constexpr int kMantissaBits = 3;  // at most
  static constexpr float kSmallest = 0x1p-22F;
  static constexpr float kLargest = 32768.0F;
  static constexpr float kValueTarget = 15.0F;      // the top of the 3-bit mantissa range
  static constexpr float kGradientTarget = 224.0F;  // the top of the 2-bit one
  static constexpr uint32_t kLowestBinade = power_of_two_bits(-22);

  /// How many of fp32's mantissa bits are dropped at an exponent of this absolute value, up to
  /// 31: 20, and one more from 4, from 8 and from 16.
  OTTAVA_INLINE static uint32_t dropped_bits(int32_t distance) {
    return (bits_of(static_cast<float>(distance | 2)) >> 23) - 128 + 20;
  }

  /// The code nearest to a magnitude within range, ties away from zero.
  OTTAVA_INLINE static uint32_t encode_magnitude(float magnitude) {
    const uint32_t bits = larger(bits_of(magnitude), uint32_t{kLowestBinade});
    const uint32_t step = dropped_bits(absolute(static_cast<int32_t>(bits >> 23) - 127));
    // Half a step up; what is left below a step is cut off further down.
    const uint32_t rounded = bits + ((1U << step) >> 1);

    const int32_t exponent = static_cast<int32_t>(rounded >> 23) - 127;
    const int32_t distance = absolute(exponent);
    const uint32_t negative = static_cast<uint32_t>(exponent >> 31) & 0x10;
    // Distance and mantissa side by side; under the leading one they are the code's low bits.
    const uint32_t mantissa = (rounded & kMantissaMask) >> step << step;
    const uint32_t dropped = dropped_bits(distance);
    const uint32_t low = (((static_cast<uint32_t>(distance) << 23) | mantissa) >> dropped) & 0x0F;
    const uint32_t wide = ((dropped - 19) << 5) | negative | low;
    const uint32_t normal = if_negative(distance - 2, (low + 8) | (negative >> 1), wide);
    const uint32_t code = if_negative(exponent + 15, exponent + 23, normal);
    return if_negative(static_cast<int32_t>(bits_of(magnitude) - power_of_two_bits(-23)), 0, code);
  }

  /// The value at or under a magnitude within range, once that is raised by `lift` / 2^32 of a gap.
  OTTAVA_INLINE static float round_down(float magnitude, uint32_t lift) {
    // Moved into the lowest binade, the gap under it is a step of fp32's bit pattern too.
    const float base = float_of(bits_of(magnitude) < kLowestBinade ? kLowestBinade : 0);
    const uint32_t bits = bits_of(magnitude + base);
    const uint32_t dropped = dropped_bits(absolute(static_cast<int32_t>(bits >> 23) - 127));
    return float_of((bits + (lift >> (32 - dropped))) >> dropped << dropped) - base;
  }

  OTTAVA_INLINE static uint32_t encode_magnitude(float magnitude, uint32_t lift) {
    return encode_magnitude(round_down(magnitude, lift));
  }

  OTTAVA_INLINE static uint32_t non_finite_code(uint32_t magnitude) {
    return magnitude == kInfinityBits ? 0x6F : 0x80;
  }

  OTTAVA_INLINE static uint32_t with_sign(uint32_t code, uint32_t sign) {
    return code | (sign & (0 - code));  // a zero has no sign; other negated codes have bit 7
  }

  OTTAVA_INLINE static float decode(uint32_t code) {
    const auto body = static_cast<int32_t>(code & 0x7F);
    const int32_t narrow = body - 0x20;
    const uint32_t fields = if_negative(narrow, ((code & 0x07) | ((code & 0x10) >> 1)) << 20,
                                        ((code & 0x0F) | 0x10) << (19 + (body >> 5)));
    const auto negative = static_cast<int32_t>(if_negative(narrow, code << 28, code << 27));
    const uint32_t normal =
        power_of_two_bits(0) + fields - if_negative(negative, 2 * (fields & ~kMantissaMask), 0);

    uint32_t magnitude = if_negative(body - 8, power_of_two_bits(body - 23), normal);
    magnitude = if_negative((body ^ 0x6F) - 1, kInfinityBits, magnitude);
    const uint32_t sign = (code << 24) & kSignBit;
    const uint32_t zero_or_nan = if_negative(static_cast<int32_t>(sign), kNanBits, 0);
    return float_of(if_negative(body - 1, zero_or_nan, magnitude) | sign);
  }

 private:
  OTTAVA_INLINE static int32_t absolute(int32_t value) { return value < 0 ? -value : value; }

  // Chained conditionals would be threaded into branches, which vectorise five times worse.
  OTTAVA_INLINE static uint32_t if_negative(int32_t test, uint32_t then, uint32_t otherwise) {
    const auto mask = static_cast<uint32_t>(test >> 31);
    return (then & mask) | (otherwise & ~mask);
  }
};

}  // namespace ottava
