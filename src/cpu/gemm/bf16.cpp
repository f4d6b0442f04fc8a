#include "cpu/gemm/bf16.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/cast/decode.h"
#include "cpu/common/transpose.h"
#include "ottava/backend/capabilities.h"
#include "ottava/cast.h"

#define OTTAVA_BF16_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))

namespace ottava::cpu {
namespace {

// 6 x 64 sums fill 24 of the 32 registers. The instruction multiplies pairs of bf16 along K.
constexpr int64_t kRows = 6;
constexpr int64_t kCols = 64;
constexpr int64_t kLanes = 16;
constexpr int64_t kVectors = kCols / kLanes;
constexpr int64_t kDepth = 1024;               // a panel this deep stays in the L2 cache
constexpr int64_t kTaskRows = 172 * kRows;     // enough to make filling a panel negligible
constexpr int64_t kGrainMultiplies = 1 << 20;  // a thread is not worth waking for fewer

// Up to 64 rows of b, as [pair along K][row], padded with zeros.
struct Panel {
  int64_t col;
  int64_t cols;
  int64_t start;
  int64_t depth;
  alignas(64) std::array<uint32_t, kDepth / 2 * kCols> pairs;
};

OTTAVA_BF16_TARGET void fill_panel(const Matrix& b, DecodeJob codes, Panel& panel) {
  alignas(64) std::array<BF16, kLanes * kDepth> decoded;
  for (int64_t col = 0; col < kCols; col += kLanes) {
    const int64_t rows = std::clamp<int64_t>(panel.cols - col, 0, kLanes);
    Matrix source = codes.out = Matrix::dense(decoded.data(), DType::kBF16, kLanes, kDepth);
    if (rows > 0 && codes.input) {
      decode_part(codes, {panel.col + col, panel.start, rows, panel.depth});
    } else if (rows > 0) {
      source = b;
      source.data = b.at<BF16>(panel.col + col, panel.start);
    }
    for (int64_t k = 0; k < panel.depth; k += 2 * kLanes) {
      const __mmask32 present = ~0U >> larger<int64_t>(k + 2 * kLanes - panel.depth, 0);
      alignas(64) std::array<uint32_t, kLanes * kLanes> square;
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        _mm512_store_si512(&square[lane * kLanes],
                           _mm512_maskz_loadu_epi16(lane < rows ? present : 0,
                                                    source.at<BF16>(lane < rows ? lane : 0, k)));
      }
      transpose_16x16(square.data(), kLanes, &panel.pairs[k / 2 * kCols + col], kCols);
    }
  }
}

using Sums = __m512[kRows][kVectors];  // NOLINT(modernize-avoid-c-arrays): keeps the attribute

template <int Elements>
OTTAVA_BF16_TARGET OTTAVA_INLINE void add_products(Sums& sums,
                                                   const std::array<const BF16*, kRows>& a,
                                                   const Panel& panel, int64_t k) {
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
    int32_t pair = 0;
    std::memcpy(&pair, a[row] + k, Elements * sizeof(BF16));
    const auto left = reinterpret_cast<__m512bh>(_mm512_set1_epi32(pair));
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      const __m512i right = _mm512_load_si512(&panel.pairs[k * (kCols / 2) + v * kLanes]);
      sums[row][v] = _mm512_dpbf16_ps(sums[row][v], left, reinterpret_cast<__m512bh>(right));
    }
  }
}

OTTAVA_BF16_TARGET OTTAVA_INLINE __m512 load(const float* from, __mmask16 mask) {
  return _mm512_maskz_loadu_ps(mask, from);
}

OTTAVA_BF16_TARGET OTTAVA_INLINE __m512 load(const BF16* from, __mmask16 mask) {
  const __m512i bits = _mm512_maskz_cvtepu16_epi32(mask, _mm256_maskz_loadu_epi16(mask, from));
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(mask, bits, 16));
}

OTTAVA_BF16_TARGET OTTAVA_INLINE void store(float* to, __mmask16 mask, __m512 values) {
  _mm512_mask_storeu_ps(to, mask, values);
}

OTTAVA_BF16_TARGET OTTAVA_INLINE void store(BF16* to, __mmask16 mask, __m512 values) {
  _mm256_mask_storeu_epi16(to, mask, reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values)));
}

// `carried` holds these rows' sums from one panel along K to the next.
template <class T>
OTTAVA_BF16_TARGET void multiply_rows(const HostGemm& gemm, const Panel& panel, int64_t first,
                                      Sums& carried) {
  const int64_t rows = smaller(kRows, gemm.out.rows - first);
  std::array<const BF16*, kRows> a{};
  for (int64_t row = 0; row < kRows; ++row) {
    a[row] = gemm.a.at<BF16>(first + smaller(row, rows - 1), panel.start);
  }
  Sums sums = {};
  const int64_t even = panel.depth / 2 * 2;
  for (int64_t k = 0; k < even; k += 2) add_products<2>(sums, a, panel, k);
  if (even < panel.depth) add_products<1>(sums, a, panel, even);

  const bool is_first = panel.start == 0;
  const bool is_last = panel.start + panel.depth == gemm.a.cols;
  const __m512 alpha = _mm512_set1_ps(static_cast<float>(gemm.alpha));
  const uint64_t present = ~uint64_t{0} >> (kCols - panel.cols);
  const T* bias = gemm.bias ? gemm.bias.at<T>(0, panel.col) : nullptr;
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
    T* out = gemm.out.at<T>(first + smaller(row, rows - 1), panel.col);
    const T* addend = gemm.accumulate ? out : bias;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      __m512 sum = is_first ? sums[row][v] : sums[row][v] + carried[row][v];
      if (!is_last) {
        carried[row][v] = sum;
        continue;
      }
      const auto mask = static_cast<__mmask16>(row < rows ? present >> (v * kLanes) : 0);
      sum *= alpha;
      if (addend != nullptr) sum += load(addend + v * kLanes, mask);
      store(out + v * kLanes, mask, sum);
    }
  }
}

template <class T>
void multiply(const Context& context, const HostGemm& gemm, const DecodeJob& codes) {
  const Matrix& out = gemm.out;
  const int64_t depth = gemm.a.cols;
  const int64_t panels = ceil_div(out.cols, kCols);
  const int64_t task_rows = round_up(ceil_div(out.rows, ceil_div(out.rows, kTaskRows)), kRows);
  const auto run = [&](int64_t begin, int64_t end) {
    Panel panel;
    alignas(64) Sums carried[kTaskRows / kRows];  // NOLINT(modernize-avoid-c-arrays)
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / panels * task_rows;
      panel.col = task % panels * kCols;
      panel.cols = smaller(kCols, out.cols - panel.col);
      for (panel.start = 0; panel.start < depth; panel.start += kDepth) {
        panel.depth = smaller(kDepth, depth - panel.start);
        fill_panel(gemm.b, codes, panel);
        for (int64_t row = 0; row < smaller(task_rows, out.rows - first); row += kRows) {
          multiply_rows<T>(gemm, panel, first + row, carried[row / kRows]);
        }
      }
    }
  };
  context.parallel_for(ceil_div(out.rows, task_rows) * panels,
                       ceil_div(kGrainMultiplies, task_rows * kCols * depth), std::cref(run));
}

// Flushing then loses only what lies 2^-40 or more below the largest term.
bool is_clear_of_flushing(const Context& context, const HostGemm& gemm, DecodeJob codes) {
  constexpr double kSmallest = 0x1p-86;
  const auto largest = [&](const Matrix& matrix) -> double {
    float result = 0.0F;
    const Matrix result_view = Matrix::dense(&result, DType::kF32, 1, 1);
    amax(context, matrix.slice_rows(0, 1), {}, result_view);  // one row nearly always suffices
    if (result < 0x1p-43F) amax(context, matrix, {}, result_view);
    return result;
  };
  std::array<BF16, kDepth> first_row;
  if (codes.input) {
    codes.out = Matrix::dense(first_row.data(), DType::kBF16, 1, smaller(kDepth, gemm.b.cols));
    decode_part(codes, {0, 0, 1, codes.out.cols});
  }
  const double a = largest(gemm.a);
  const double b = largest(codes.input ? codes.out : gemm.b);
  return smaller(smaller(a, b), a * b) >= kSmallest;
}

bool has_matrix_units() {
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 0, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  return ((leaf[3] >> 22) & 1U) != 0;  // AMX-BF16
}

}  // namespace

bool try_bf16_gemm(const Context& context, const HostGemm& gemm, const DecodeJob& codes) {
  static const bool host_is_faster = has_matrix_units();
  if (!capabilities(context).bf16_gemm) return false;
  if (codes.input && gemm.a.rows > 2 * kTaskRows) return false;
  const bool wide = gemm.out.dtype == DType::kF32;
  const bool contiguous = gemm.a.has_contiguous_rows() && gemm.b.has_contiguous_rows();
  if (wide ? !is_clear_of_flushing(context, gemm, codes) : host_is_faster || !contiguous)
    return false;

  const ScratchMatrix a = with_contiguous_rows(context, gemm.a);
  const ScratchMatrix b = with_contiguous_rows(context, gemm.b);
  HostGemm by_rows = gemm;
  by_rows.a = a;
  by_rows.b = b;
  (wide ? multiply<float> : multiply<BF16>)(context, by_rows, codes);
  return true;
}

}  // namespace ottava::cpu

#else

bool ottava::cpu::try_bf16_gemm(const Context& /*context*/, const HostGemm& /*gemm*/,
                                const DecodeJob& /*codes*/) {
  return false;
}

#endif
