#include "audit/reference.h"

#include <array>
#include <cmath>
#include <random>

#include "core/runtime/download.h"

namespace ottava::audit {
namespace {

constexpr int64_t kProbes = 4;

template <class A, class B>
double dot(const A* a, const B* b, int64_t count) {
  constexpr int64_t kLanes = 8;  // independent sums, which the compiler may vectorise
  std::array<double, kLanes> lanes{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += double{a[i + lane]} * b[i + lane];
  }
  double sum = 0.0;
  for (; i < count; ++i) sum += double{a[i]} * b[i];
  for (const double lane : lanes) sum += lane;
  return sum;
}

}  // namespace

Values fetch(const Context& context, const Matrix& matrix) {
  const ScratchMatrix host = download(context, matrix);
  return tabulate(context, host.rows, host.cols,
                  [&](int64_t row, int64_t col) { return host.load(row, col); });
}

Encoded fetch(const Context& context, const Quantized& matrix) {
  const ScratchMatrix host = download(context, matrix.codes);
  return {tabulate(context, host.rows, host.cols,
                   [&](int64_t row, int64_t col) { return *host.at<uint8_t>(row, col); }),
          fetch(context, matrix.scales), matrix.format, matrix.block};
}

Values transposed(const Context& context, const Values& values) {
  return tabulate(context, values.cols, values.rows,
                  [&](int64_t row, int64_t col) { return values(col, row); });
}

Values gather(const Context& context, const Values& values, const Indices& rows,
              const Indices& cols) {
  if (!values) return {};
  return tabulate(context, std::ssize(rows), std::ssize(cols),
                  [&](int64_t row, int64_t col) { return values(rows[row], cols[col]); });
}

Indices spread(int64_t size, int64_t count) {
  Indices positions(smaller(size, count));
  count = std::ssize(positions);
  std::minstd_rand engine;  // even steps would meet the same place in every sequence or head
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = i * size / count;
    positions[i] = first + static_cast<int64_t>(engine()) % ((i + 1) * size / count - first);
  }
  return positions;
}

Indices block_indices(int64_t extent, int64_t size) {
  Indices indices(size);
  for (int64_t position = 0; position < size; ++position) {
    indices[position] = Block::index(extent, position);
  }
  return indices;
}

Values block_amaxes(const Values& input, Block block) {
  Values amaxes(Block::count(block.rows, input.rows), Block::count(block.cols, input.cols));
  const Indices across = block_indices(block.cols, input.cols);
  for (int64_t row = 0; row < input.rows; ++row) {
    float* line = &amaxes(Block::index(block.rows, row), 0);
    for (int64_t col = 0; col < input.cols; ++col) {
      line[across[col]] = larger(line[across[col]], std::abs(input(row, col)));
    }
  }
  return amaxes;
}

Encoded reference_cast(const Context& context, const Values& input, const CastSpec& spec,
                       Values basis) {
  Encoded result{.scales = basis ? std::move(basis) : block_amaxes(input, spec.block),
                 .format = spec.format,
                 .block = spec.block};
  for (float& scale : result.scales.data) scale = spec.scaling.scale(scale);
  const Indices down = block_indices(spec.block.rows, input.rows);
  const Indices across = block_indices(spec.block.cols, input.cols);
  result.codes = with_format(spec.format, [&]<class F>(F) {
    return tabulate(context, input.rows, input.cols, [&](int64_t row, int64_t col) {
      const float multiplier = multiplier_of(result.scales(down[row], across[col]));
      if (!spec.dither) return encode<F>(input(row, col), multiplier);
      return encode<F>(input(row, col), multiplier, spec.dither.line(row).lift(col));
    });
  });
  return result;
}

Values decoded(const Context& context, const Encoded& matrix) {
  std::array<float, 256> table{};
  for (uint32_t code = 0; code < table.size(); ++code) {
    table[code] = with_format(matrix.format, [&]<class F>(F) { return F::decode(code); });
  }
  const Indices down = block_indices(matrix.block.rows, matrix.codes.rows);
  const Indices across = block_indices(matrix.block.cols, matrix.codes.cols);
  return tabulate(context, matrix.codes.rows, matrix.codes.cols, [&](int64_t row, int64_t col) {
    return table[matrix.codes(row, col)] * matrix.scales(down[row], across[col]);
  });
}

Grid<double> reference_gemm(const Context& context, const Terms& terms, const Indices& rows) {
  Grid<double> result(std::ssize(rows), terms.b.rows);
  for_each_row(context, result.cols, result.rows * terms.a.cols, [&](int64_t col) {
    for (int64_t i = 0; i < result.rows; ++i) {
      result(i, col) = dot(&terms.a(rows[i], 0), &terms.b(col, 0), terms.a.cols) +
                       (terms.bias ? terms.bias(0, col) : 0.0) +
                       (terms.addend ? terms.addend(rows[i], col) : 0.0);
    }
  });
  return result;
}

std::vector<double> estimate_row_errors(const Context& context, const Terms& terms,
                                        const Values& out) {
  // Weights far from zero, so that no element hides; and not just signs, which let two cancel.
  std::mt19937 engine;
  std::uniform_real_distribution<double> size(0.7, 1.27);  // the mean square is one
  Grid<double> probes(kProbes, out.cols);
  for (double& weight : probes.data) weight = engine() % 2 == 0 ? size(engine) : -size(engine);

  Grid<double> projected(kProbes, terms.b.cols);
  std::array<double, kProbes> offsets{};
  for_each_row(context, kProbes, terms.b.rows * terms.b.cols, [&](int64_t probe) {
    for (int64_t row = 0; row < terms.b.rows; ++row) {
      const double weight = probes(probe, row);
      for (int64_t k = 0; k < terms.b.cols; ++k) projected(probe, k) += weight * terms.b(row, k);
    }
    if (terms.bias) offsets[probe] = dot(&terms.bias(0, 0), &probes(probe, 0), out.cols);
  });

  std::vector<double> errors(out.rows);
  for_each_row(context, out.rows, out.cols + terms.a.cols, [&](int64_t row) {
    for (int64_t probe = 0; probe < kProbes; ++probe) {
      const double* weights = &probes(probe, 0);
      double residual = dot(&out(row, 0), weights, out.cols) - offsets[probe] -
                        dot(&terms.a(row, 0), &projected(probe, 0), terms.a.cols);
      if (terms.addend) residual -= dot(&terms.addend(row, 0), weights, out.cols);
      errors[row] += residual * residual / kProbes;
    }
  });
  return errors;
}

}  // namespace ottava::audit
