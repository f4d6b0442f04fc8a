// The shapes that a grouped GEMM accepts.
#pragma once

#include "ottava/backend/error.h"
#include "ottava/grouped.h"

namespace ottava {

/// Whether the groups' weights lie one above the other, rather than side by side.
inline bool is_stacked_by_rows(const GroupedGemm& gemm) {
  return gemm.b.rows() == gemm.groups * gemm.out.cols && gemm.b.cols() == gemm.a.cols();
}

inline void require_shapes(const GroupedGemm& gemm) {
  const auto& [a, b, out, groups, ragged, options] = gemm;
  require(groups > 0, "a grouped GEMM needs at least one group");
  require(!options.epilogue.bias && !options.epilogue.accumulate,
          "a grouped GEMM takes no bias and does not accumulate");
  const bool side_by_side = b.rows() == out.cols && b.cols() == groups * a.cols();
  const bool fits =
      ragged == Ragged::kRows
          ? out.rows == a.rows() && (is_stacked_by_rows(gemm) || side_by_side)
          : a.cols() == b.cols() && out.rows == groups * a.rows() && out.cols == b.rows();
  require(fits, groups, " groups of (", a.rows(), ", ", a.cols(), ") and (", b.rows(), ", ",
          b.cols(), ") do not give a (", out.rows, ", ", out.cols, ") result");
}

}  // namespace ottava
