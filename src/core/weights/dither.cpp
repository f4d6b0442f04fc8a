// Under one scale, a grid of 2^k values in each binade shows as a wave in the histogram of
// mantissas. The wave stays while training spreads the values, for as long as it biases rounding.
#include "ottava/dither.h"

#include <array>
#include <complex>
#include <numbers>
#include <vector>

namespace ottava {
namespace {

constexpr int kBins = 128;  // bf16's mantissas, whose own grid therefore does not show

// E4M3's eight values in a binade, as a scale that is no power of two stretches them.
constexpr int kFewestWaves = 5;
constexpr int kMostWaves = 12;

// The edges of a smooth distribution make waves of up to 0.1, as does bf16's grid under a scale,
// and such weak ones bias rounding by less than a quarter.
constexpr double kWeakestWave = 0.12;

// Sampling noise passes this many of its deviations once in 10^7.
constexpr double kDeviations = 4.0;

const auto phases = [] {
  std::array<std::complex<double>, kBins> table;
  for (int i = 0; i < kBins; ++i) table[i] = std::polar(1.0, 2 * std::numbers::pi * i / kBins);
  return table;
}();

// The magnitudes that are finite and not zero, in bf16's bits.
std::vector<uint16_t> magnitudes_of(const Matrix& sample) {
  std::vector<uint16_t> magnitudes;
  magnitudes.reserve(sample.rows * sample.cols);
  for (int64_t row = 0; row < sample.rows; ++row) {
    for (int64_t col = 0; col < sample.cols; ++col) {
      const uint32_t bits = magnitude_bits(sample.load(row, col));
      if (bits != 0 && bits < kInfinityBits) magnitudes.push_back(bits >> 16);
    }
  }
  return magnitudes;
}

int median_binade(const std::vector<uint16_t>& magnitudes) {
  std::array<size_t, 256> counts{};
  for (const uint16_t magnitude : magnitudes) ++counts[magnitude / kBins];
  int binade = 0;
  for (size_t seen = counts[0]; 2 * seen < magnitudes.size(); seen += counts[binade]) ++binade;
  return binade;
}

}  // namespace

bool is_coarse(const Matrix& sample) {
  const std::vector<uint16_t> magnitudes = magnitudes_of(sample);
  // Any evenly spaced grid is coarse near zero, where rounding matters least.
  const int lowest = median_binade(magnitudes) - 1;
  std::array<int64_t, kBins> counts{};
  double total = 0.0;
  for (const uint16_t magnitude : magnitudes) {
    const int counted = magnitude / kBins >= lowest ? 1 : 0;
    counts[magnitude % kBins] += counted;
    total += counted;
  }
  for (int waves = kFewestWaves; waves <= kMostWaves; ++waves) {
    std::complex<double> sum;
    for (int i = 0; i < kBins; ++i) {
      sum += static_cast<double>(counts[i]) * phases[i * waves % kBins];
    }
    if (std::abs(sum) > total * kWeakestWave + kDeviations * std::sqrt(total)) return true;
  }
  return false;
}

}  // namespace ottava
