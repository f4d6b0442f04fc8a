// E5M2, torch's float8_e5m2: the top byte of an IEEE half.
#pragma once

#include "ottava/formats/minifloat.h"

namespace ottava {

struct E5M2 : MiniFloat<5, 2> {
  static constexpr const char* kName = "e5m2";
  static constexpr float kLargest = 57344.0F;
  static constexpr float kValueTarget = kLargest;
  static constexpr float kGradientTarget = kLargest;

  OTTAVA_INLINE static uint32_t non_finite_code(uint32_t magnitude) {
    return magnitude == kInfinityBits ? 0x7C : 0x7E;
  }

  OTTAVA_INLINE static uint32_t with_sign(uint32_t code, uint32_t sign) { return code | sign; }

  OTTAVA_INLINE static float decode(uint32_t code) {
    const uint32_t body = code & 0x7F;
    const uint32_t magnitude =
        body >= 0x7C ? (body << kDroppedBits) | kInfinityBits : bits_of(decode_magnitude(body));
    return float_of(magnitude | ((code << 24) & kSignBit));
  }
};

}  // namespace ottava
