#include "audit/measures.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>

namespace ottava::audit {
namespace {

// A row or column that happens to be exact must not make up for many that are lost.
constexpr double kBestLineDecibels = 48.0;
// An amax times the reciprocal of its scale can pass the largest code by a rounding.
constexpr float kSaturationSlack = 1.0001F;
constexpr int64_t kExactMultiplications = int64_t{1} << 22;
constexpr int64_t kFewestExactRows = 4;

template <class... Parts>
std::string at(const char* what, int64_t row, int64_t col, const Parts&... parts) {
  std::ostringstream text;
  text.precision(9);
  text << what << " (" << row << ", " << col << ") is " << std::hex << std::showbase;
  (text << ... << parts);
  return text.str();
}

template <class T>
std::string first_difference(const char* what, const Grid<T>& actual, const Grid<T>& expected) {
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t col = 0; col < expected.cols; ++col) {
      if (actual(row, col) == expected(row, col)) continue;
      return at(what, row, col, +actual(row, col), ", but the reference has ", +expected(row, col));
    }
  }
  return {};
}

double mean_decibels(const std::vector<Energy>& lines) {
  double sum = 0.0;
  int64_t count = 0;
  for (const Energy& line : lines) {
    if (line.signal == 0.0) continue;
    sum += std::clamp(line.decibels(), 0.0, kBestLineDecibels);
    ++count;
  }
  return sum / static_cast<double>(count);
}

// A format's signal-to-noise ratio on Gaussian data whose amax is four deviations.
template <class F>
double gaussian_decibels(float amax) {
  constexpr int kPoints = 1021;
  Energy energy;
  for (int point = 1; point <= kPoints; ++point) {
    const double deviations = 4.0 * point / kPoints;
    const auto value = static_cast<float>(amax * deviations / 4.0);
    const double error = F::decode(encode<F>(value, 1.0F)) - value;
    const double density = std::exp(-deviations * deviations / 2.0);
    energy += {density * value * value, density * error * error};
  }
  return energy.decibels();
}

std::vector<double> column_energies(const Values& values) {
  std::vector<double> sums(values.cols);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; ++col) {
      sums[col] += double{values(row, col)} * values(row, col);
    }
  }
  return sums;
}

}  // namespace

std::string find_non_finite(const Values& values) {
  const auto found = std::ranges::find_if_not(values.data, is_finite);
  if (found == values.data.end()) return {};
  const int64_t index = found - values.data.begin();
  return at("element", index / values.cols, index % values.cols,
            std::isnan(*found) ? "NaN" : "infinite");
}

std::string find_made_finite(const Values& input, const Values& result) {
  for (int64_t row = 0; row < input.rows; ++row) {
    for (int64_t col = 0; col < input.cols; ++col) {
      if (is_finite(input(row, col)) || !is_finite(result(row, col))) continue;
      return at("element", row, col, result(row, col), ", so it lost an overflow");
    }
  }
  return {};
}

bool all_finite(const Values& values) { return std::ranges::all_of(values.data, is_finite); }

bool overflows(const Context& context, const Terms& terms, const Values& out, DType dtype) {
  constexpr double kSlack = 0.99;  // for the sum's rounding, and bf16's largest value
  const double limit = kSlack * (dtype == DType::kF16 ? 65504 : std::numeric_limits<float>::max());
  const auto found = std::ranges::find_if_not(out.data, is_finite);
  if (found == out.data.end()) return false;
  const int64_t row = (found - out.data.begin()) / out.cols;
  return std::ranges::any_of(reference_gemm(context, terms, {row}).data,
                             [&](double value) { return std::abs(value) >= limit; });
}

std::string find_difference(const Encoded& actual, const Encoded& expected) {
  const std::string scale = first_difference("scale", actual.scales, expected.scales);
  return scale.empty() ? first_difference("code", actual.codes, expected.codes) : scale;
}

std::string find_wrong_sum(const Values& input, const Values& column_sums, DType dtype) {
  constexpr double kSummingError = 0x1p-14;  // of the magnitudes, for a sum in fp32
  if (!column_sums) return {};
  std::vector<double> sums(input.cols);
  std::vector<double> magnitudes(input.cols);
  for (int64_t row = 0; row < input.rows; ++row) {
    for (int64_t col = 0; col < input.cols; ++col) {
      sums[col] += input(row, col);
      magnitudes[col] += std::abs(input(row, col));
    }
  }
  for (int64_t col = 0; col < input.cols; ++col) {
    const double allowed = roundoff(dtype) * std::abs(sums[col]) + kSummingError * magnitudes[col] +
                           smallest_value(dtype);
    if (std::abs(column_sums(0, col) - sums[col]) <= allowed) continue;
    return at("bias gradient", 0, col, column_sums(0, col), ", but the reference has ", sums[col]);
  }
  return {};
}

double roundoff(DType dtype) {
  if (dtype == DType::kF32) return 0x1p-24;
  return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
}

// bf16 GEMMs may flush subnormals to zero.
double smallest_value(DType dtype) { return dtype == DType::kF16 ? 0x1p-24 : 0x1p-126; }

OperandFindings measure_cast(const Context& context, const Values& input, const CastSpec& spec,
                             const Encoded& encoded, const Values& values) {
  constexpr int64_t kBandRows = 64;
  const float largest = with_format(spec.format, []<class F>(F) { return F::kLargest; });
  const Indices across = block_indices(spec.block.cols, input.cols);
  const int64_t band_count = ceil_div(input.rows, kBandRows);
  std::vector<OperandFindings> bands(band_count);
  Grid<Energy> band_columns(band_count, input.cols);
  std::vector<Energy> rows(input.rows);
  for_each_row(context, band_count, kBandRows * input.cols, [&](int64_t band) {
    OperandFindings found;
    for (int64_t row = band * kBandRows; row < smaller((band + 1) * kBandRows, input.rows); ++row) {
      const float* scales = &encoded.scales(Block::index(spec.block.rows, row), 0);
      Energy line;
      for (int64_t col = 0; col < input.cols; ++col) {
        const double value = input(row, col);
        const double error = values(row, col) - value;
        const Energy energy{value * value, error * error};
        line += energy;
        band_columns(band, col) += energy;
        if (values(row, col) == 0.0F && value != 0.0) ++found.underflowed;
        if (std::abs(value) > double{scales[across[col]]} * largest * kSaturationSlack) {
          ++found.saturated;
          found.saturation_noise += energy.noise;
        }
      }
      found.energy += rows[row] = line;
    }
    bands[band] = found;
  });

  OperandFindings total{.casts = 1, .values = input.rows * input.cols};
  std::vector<Energy> columns(input.cols);
  for (int64_t band = 0; band < band_count; ++band) {
    total += bands[band];
    for (int64_t col = 0; col < input.cols; ++col) columns[col] += band_columns(band, col);
  }
  if (total.energy.signal == 0.0) return total;
  total.live_casts = 1;
  total.typical_decibels = smaller(mean_decibels(rows), mean_decibels(columns));
  total.expected_decibels = with_format(spec.format, [&]<class F>(F) {
    return gaussian_decibels<F>(spec.scaling.needs_amax() ? spec.scaling.target : F::kValueTarget);
  });
  return total;
}

Deviation measure_gemm(const Context& context, const Terms& terms, const Values& out) {
  Deviation result{.elements = out.rows * out.cols};
  const std::vector<double> a = column_energies(terms.a);
  const std::vector<double> b = column_energies(terms.b);
  for (size_t k = 0; k < a.size(); ++k) result.uncancelled_signal += a[k] * b[k];
  const auto depth = static_cast<double>(a.size());
  const auto against = [&](const std::vector<double>& energies, int64_t other_rows) {
    return std::sqrt(depth * std::reduce(energies.begin(), energies.end()) *
                     static_cast<double>(other_rows));
  };
  result.flushing = smallest_value(DType::kF32) * (against(a, out.cols) + against(b, out.rows) +
                                                   depth * std::sqrt(result.elements));

  Indices rows = every(out.rows);
  const int64_t exact = larger(kExactMultiplications / std::ssize(terms.b.data), kFewestExactRows);
  if (exact < out.rows) {
    const std::vector<double> errors = estimate_row_errors(context, terms, out);
    std::ranges::nth_element(rows, rows.begin() + exact, std::greater{},
                             [&](int64_t row) { return errors[row]; });
    for (const int64_t row : std::span(rows).subspan(exact)) {
      result.energy.noise += errors[row];
      for (int64_t col = 0; col < out.cols; ++col) {
        result.energy.signal += double{out(row, col)} * out(row, col);
      }
    }
    rows.resize(exact);
  }

  const Grid<double> expected = reference_gemm(context, terms, rows);
  for (int64_t i = 0; i < expected.rows; ++i) {
    for (int64_t col = 0; col < out.cols; ++col) {
      const double error = out(rows[i], col) - expected(i, col);
      result.energy += {expected(i, col) * expected(i, col), error * error};
      result.largest = larger(result.largest, std::abs(error));
    }
  }
  return result;
}

}  // namespace ottava::audit
