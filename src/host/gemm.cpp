// A dense GEMM: both operands are copied into fp32 panels, and each pair of panels makes one
// tile of the result in registers.
#include <array>
#include <cstring>

#include "cpu/common/isa.h"
#include "ottava/host.h"

namespace ottava {
namespace {

// A tile is 6 rows of 2 vectors, which with its operands fills 16 registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = 2;
constexpr int64_t kGrainMultiplications = int64_t{1} << 20;
constexpr int64_t kGrainElements = int64_t{1} << 15;

// Row p of the result holds rows [p * Height, (p + 1) * Height) of `matrix`, column by column.
template <int64_t Height>
ScratchMatrix to_panels(const Context& context, const Matrix& matrix) {
  ScratchMatrix panels(context, DType::kF32, ceil_div(matrix.rows, Height), matrix.cols * Height);
  with_float_type(matrix.dtype, [&]<class T>(T) {
    const auto fill = [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t first = panel * Height;
        float* out = panels.at<float>(panel, 0);
        for (int64_t col = 0; col < matrix.cols; ++col) {
          for (int64_t row = first; row < first + Height; ++row) {
            *out++ = row < matrix.rows ? to_float(*matrix.at<T>(row, col)) : 0.0F;
          }
        }
      }
    };
    context.parallel_for(panels.rows, ceil_div(kGrainElements, panels.cols), fill);
  });
  return panels;
}

template <int64_t Lanes>
using Tile = std::array<std::array<float, kTileVectors * Lanes>, kTileRows>;

template <int64_t Lanes>
Tile<Lanes> multiply_panels(const float* a, const float* b, int64_t depth) {
  // Only a typedef keeps the attribute of a size that depends on a template's argument.
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float))));  // NOLINT
  Vector sums[kTileRows][kTileVectors] = {};
  for (int64_t k = 0; k < depth; ++k, a += kTileRows) {
    for (int64_t part = 0; part < kTileVectors; ++part, b += Lanes) {
      Vector values;
      std::memcpy(&values, b, sizeof(values));
      for (int64_t row = 0; row < kTileRows; ++row) sums[row][part] += a[row] * values;
    }
  }
  return std::bit_cast<Tile<Lanes>>(sums);
}

template <int64_t Lanes>
void store_tile(const HostGemm& gemm, const Tile<Lanes>& tile, int64_t top, int64_t left) {
  const Matrix& out = gemm.out;
  const auto alpha = static_cast<float>(gemm.alpha);
  for (int64_t row = top; row < smaller(top + kTileRows, out.rows); ++row) {
    for (int64_t col = left; col < smaller(left + kTileVectors * Lanes, out.cols); ++col) {
      float value = alpha * tile[row - top][col - left];
      if (gemm.bias) value += gemm.bias.load(0, col);
      if (gemm.accumulate) value += out.load(row, col);
      out.store(row, col, value);
    }
  }
}

template <int64_t Lanes>
void multiply(const Context& context, const HostGemm& gemm) {
  constexpr int64_t kTileCols = kTileVectors * Lanes;
  const int64_t depth = gemm.a.cols;
  const ScratchMatrix a = to_panels<kTileRows>(context, gemm.a);
  const ScratchMatrix b = to_panels<kTileCols>(context, gemm.b);
  // Neighbouring tiles share their wider panel, which stays in cache.
  const auto run = [&](int64_t begin, int64_t end) {
    cpu::vectorised([&] {
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t down = tile % a.rows;
        const int64_t across = tile / a.rows;
        store_tile<Lanes>(
            gemm, multiply_panels<Lanes>(a.at<float>(down, 0), b.at<float>(across, 0), depth),
            down * kTileRows, across * kTileCols);
      }
    });
  };
  context.parallel_for(a.rows * b.rows, ceil_div(kGrainMultiplications, kTileRows * b.cols), run);
}

}  // namespace

void HostContext::host_gemm(const HostGemm& gemm) const {
  const cpu::Isa isa = cpu::active_isa();
  if (isa == cpu::Isa::kAvx512) return multiply<16>(*this, gemm);
  if (isa == cpu::Isa::kAvx2) return multiply<8>(*this, gemm);
  multiply<4>(*this, gemm);
}

}  // namespace ottava
