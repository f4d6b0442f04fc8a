#include "cpu/cast/encode.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "cpu/common/isa.h"

namespace ottava::cpu {
namespace {

alignas(64) const auto table = [] {
  using Keys = HiF8Table;
  std::array<uint8_t, 2 * Keys::kNegative> codes{};
  for (uint32_t key = 0; key <= Keys::kNanKey; ++key) {
    uint32_t magnitude = Keys::kLowest + (key << Keys::kDroppedBits);
    if (key >= Keys::kInfinityKey) magnitude = key == Keys::kNanKey ? kNanBits : kInfinityBits;
    codes[key] = encode<HiF8>(float_of(magnitude), 1.0F);
    codes[key | Keys::kNegative] = encode<HiF8>(float_of(magnitude | kSignBit), 1.0F);
  }
  return codes;
}();

#if defined(__x86_64__)
// The positive half of the table fits in ten registers. One instruction picks pairs of codes from
// two of them, which hold a page of 128.
__attribute__((target("avx512f,avx512bw,avx512vl"))) void look_up_in_registers(const uint16_t* keys,
                                                                               uint8_t* codes,
                                                                               int64_t count) {
  constexpr int64_t kLanes = 32;
  constexpr int kPage = 128;
  constexpr int kPages = ceil_div(HiF8Table::kNanKey + 1, kPage);
  __m512i part[2 * kPages];
  for (int i = 0; i < 2 * kPages; ++i) part[i] = _mm512_load_si512(&table[i * kPage / 2]);
  const __m512i negative = _mm512_set1_epi16(HiF8Table::kNegative);
  for (int64_t i = 0; i < count; i += kLanes) {
    const __mmask32 present = ~0U >> larger<int64_t>(i + kLanes - count, 0);
    const __m512i key = _mm512_maskz_loadu_epi16(present, keys + i);
    const __m512i size = _mm512_and_si512(key, _mm512_set1_epi16(HiF8Table::kNegative - 1));
    const __m512i index = _mm512_srli_epi16(key, 1);
    __m512i pairs = _mm512_permutex2var_epi16(part[0], index, part[1]);
    for (int page = 1; page < kPages; ++page) {
      const __m512i found = _mm512_permutex2var_epi16(part[2 * page], index, part[2 * page + 1]);
      const __mmask32 reached = _mm512_cmpge_epu16_mask(size, _mm512_set1_epi16(page * kPage));
      pairs = _mm512_mask_mov_epi16(pairs, reached, found);
    }
    const __mmask32 odd = _mm512_test_epi16_mask(key, _mm512_set1_epi16(1));
    const __m512i code = _mm512_mask_srli_epi16(pairs, odd, pairs, 8);
    // HiF8::with_sign, in the low bytes.
    const __m512i sign = _mm512_srli_epi16(_mm512_and_si512(key, negative), 3);
    const __m512i negated = _mm512_sub_epi16(_mm512_setzero_si512(), code);
    const __m512i result = _mm512_or_si512(code, _mm512_and_si512(sign, negated));
    _mm256_mask_storeu_epi8(codes + i, present, _mm512_maskz_cvtepi16_epi8(present, result));
  }
}
#endif

}  // namespace

void HiF8Table::look_up(const uint16_t* keys, uint8_t* codes, int64_t count) {
#if defined(__x86_64__)
  if (active_isa() == Isa::kAvx512) return look_up_in_registers(keys, codes, count);
#endif
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) codes[i] = table[keys[i]];
}

}  // namespace ottava::cpu
