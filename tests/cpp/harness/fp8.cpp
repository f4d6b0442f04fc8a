// The FP8 conversion instructions, in arithmetic that owes nothing to the library's encoders.
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>

namespace {

// Rounds to nearest even. Infinity saturates, and every NaN becomes 0x7F.
unsigned to_code(float value, __nv_fp8_interpretation_t format) {
  if (std::isnan(value)) return 0x7F;
  const int mantissa_bits = format == __NV_E4M3 ? 3 : 2;
  const int lowest_exponent = format == __NV_E4M3 ? -6 : -14;
  const float magnitude = std::min(std::abs(value), format == __NV_E4M3 ? 448.0F : 57344.0F);
  const int exponent = std::max(std::ilogb(magnitude), lowest_exponent);
  const auto steps = static_cast<int>(std::rint(std::ldexp(magnitude, mantissa_bits - exponent)));
  return (std::signbit(value) ? 0x80 : 0) + ((exponent - lowest_exponent) << mantissa_bits) + steps;
}

uint16_t to_half(unsigned code, __nv_fp8_interpretation_t format) {
  const unsigned body = code & 0x7F;
  if (format == __NV_E5M2) return body > 0x7C ? 0x7FFF : code << 8;
  if (body == 0x7F) return 0x7FFF;
  constexpr uint16_t kSubnormals[] = {0, 0x1800, 0x1C00, 0x1E00, 0x2000, 0x2100, 0x2200, 0x2300};
  return (code & 0x80) << 8 | (body < 8 ? kSubnormals[body] : (body << 7) + 0x2000);
}

}  // namespace

__nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 values, __nv_saturation_t /*saturation*/,
                                              __nv_fp8_interpretation_t format) {
  return to_code(values.x, format) | to_code(values.y, format) << 8;
}

__half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t codes,
                                       __nv_fp8_interpretation_t format) {
  return {to_half(codes & 0xFF, format), to_half(codes >> 8, format)};
}
