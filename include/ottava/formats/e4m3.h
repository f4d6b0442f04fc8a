// E4M3, torch's float8_e4m3fn: no infinity, and one NaN of each sign.
#pragma once

#include "ottava/formats/minifloat.h"

namespace ottava {

struct E4M3 : MiniFloat<4, 3> {
  static constexpr const char* kName = "e4m3";
  static constexpr float kLargest = 448.0F;
  static constexpr float kValueTarget = kLargest;
  static constexpr float kGradientTarget = kLargest;

  OTTAVA_INLINE static uint32_t non_finite_code(uint32_t /*magnitude*/) { return 0x7F; }

  OTTAVA_INLINE static uint32_t with_sign(uint32_t code, uint32_t sign) { return code | sign; }

  OTTAVA_INLINE static float decode(uint32_t code) {
    const uint32_t body = code & 0x7F;
    const uint32_t magnitude = body == 0x7F ? kNanBits : bits_of(decode_magnitude(body));
    return float_of(magnitude | ((code << 24) & kSignBit));
  }
};

}  // namespace ottava
