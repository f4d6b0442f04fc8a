#include "cpu/cast/widen.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <array>

#include "cpu/common/isa.h"

namespace ottava::cpu {
namespace {

template <class F>
void compute(const uint8_t* __restrict codes, int64_t count, BF16* __restrict values) {
  for (int64_t i = 0; i < count; ++i) values[i].bits = bits_of(F::decode(codes[i])) >> 16;
}

#if defined(__x86_64__)
using Table = std::array<BF16, 256>;

template <class F>
const Table& table_of() {
  alignas(64) static const Table table = [] {
    Table values{};
    for (int code = 0; code < 256; ++code) values[code].bits = bits_of(F::decode(code)) >> 16;
    return values;
  }();
  return table;
}

// All 256 values fit in eight registers, and a permutation looks up among 64 of them.
__attribute__((target("avx512f,avx512bw,avx512vl"))) void look_up(const Table& table,
                                                                  const uint8_t* codes,
                                                                  int64_t count, BF16* values) {
  constexpr int64_t kLanes = 32;
  __m512i part[8];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector attribute
  for (int64_t i = 0; i < 8; ++i) part[i] = _mm512_load_si512(&table[i * kLanes]);
  for (int64_t i = 0; i < count; i += kLanes) {
    const __mmask32 present = ~0U >> larger<int64_t>(i + kLanes - count, 0);
    const __m512i index = _mm512_cvtepu8_epi16(_mm256_maskz_loadu_epi8(present, codes + i));
    const __mmask32 bit6 = _mm512_test_epi16_mask(index, _mm512_set1_epi16(0x40));
    const __mmask32 bit7 = _mm512_test_epi16_mask(index, _mm512_set1_epi16(0x80));
    const __m512i low =
        _mm512_mask_blend_epi16(bit6, _mm512_permutex2var_epi16(part[0], index, part[1]),
                                _mm512_permutex2var_epi16(part[2], index, part[3]));
    const __m512i high =
        _mm512_mask_blend_epi16(bit6, _mm512_permutex2var_epi16(part[4], index, part[5]),
                                _mm512_permutex2var_epi16(part[6], index, part[7]));
    _mm512_mask_storeu_epi16(values + i, present, _mm512_mask_blend_epi16(bit7, low, high));
  }
}
#endif

}  // namespace

void widen_codes(Format format, const uint8_t* codes, int64_t count, BF16* values) {
  with_format(format, [&]<class F>(F) {
#if defined(__x86_64__)
    if (active_isa() == Isa::kAvx512) return look_up(table_of<F>(), codes, count, values);
#endif
    vectorised([&] { compute<F>(codes, count, values); });
  });
}

}  // namespace ottava::cpu
