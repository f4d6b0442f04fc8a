// Casts and GEMMs as plain host loops. They share the formats and the scale rules with the
// kernels, and nothing else.
#pragma once

#include <span>
#include <vector>

#include "ottava/matmul.h"

namespace ottava::audit {

using Indices = std::vector<int64_t>;

/// A row-major matrix on the host.
template <class T>
struct Grid {
  Grid() = default;
  Grid(int64_t row_count, int64_t col_count)
      : rows(row_count), cols(col_count), data(row_count * col_count) {}

  explicit operator bool() const { return !data.empty(); }
  T& operator()(int64_t row, int64_t col) { return data[row * cols + col]; }
  const T& operator()(int64_t row, int64_t col) const { return data[row * cols + col]; }

  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<T> data;
};

using Values = Grid<float>;

struct Encoded {
  Grid<uint8_t> codes;
  Values scales;
  Format format = Format::kE4M3;
  Block block;
};

/// Calls `body(row)` in parallel, for rows that each take about `cost` steps.
template <class Body>
void for_each_row(const Context& context, int64_t rows, int64_t cost, const Body& body) {
  constexpr int64_t kGrain = int64_t{1} << 14;
  context.parallel_for(rows, ceil_div(kGrain, larger<int64_t>(cost, 1)),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row) body(row);
                       });
}

/// A grid with `element(row, col)` in each place.
template <class Element>
auto tabulate(const Context& context, int64_t rows, int64_t cols, const Element& element) {
  Grid<decltype(element(0, 0))> grid(rows, cols);
  for_each_row(context, rows, cols, [&](int64_t row) {
    for (int64_t col = 0; col < cols; ++col) grid(row, col) = element(row, col);
  });
  return grid;
}

/// From the device to the host. An absent matrix gives an empty grid.
Values fetch(const Context& context, const Matrix& matrix);
Encoded fetch(const Context& context, const Quantized& matrix);

Values transposed(const Context& context, const Values& values);
/// The elements where `rows` and `cols` cross.
Values gather(const Context& context, const Values& values, const Indices& rows,
              const Indices& cols);
/// `count` positions, or all if there are no more, spread over `size` at uneven steps.
Indices spread(int64_t size, int64_t count);
inline Indices every(int64_t size) { return spread(size, size); }

/// For each of `size` positions, the block of that `extent` that holds it.
Indices block_indices(int64_t extent, int64_t size);

Values block_amaxes(const Values& input, Block block);

/// `basis` has one element for each block; if it is empty, each block's amax serves.
Encoded reference_cast(const Context& context, const Values& input, const CastSpec& spec,
                       Values basis = {});
Values decoded(const Context& context, const Encoded& matrix);

/// a * b^T + bias + addend; the last two may be empty.
struct Terms {
  Values a;
  Values b;
  Values bias;
  Values addend;
};

/// The chosen rows of the result.
Grid<double> reference_gemm(const Context& context, const Terms& terms, const Indices& rows);

/// For each row of `out`, an unbiased estimate of its squared distance from the result. Every
/// element counts, yet it costs only a few matrix-vector products (Freivalds' method).
std::vector<double> estimate_row_errors(const Context& context, const Terms& terms,
                                        const Values& out);

}  // namespace ottava::audit
