// Checks the arguments of RoPE.
#include "ottava/fused/rope.h"
#include "ottava/backend/error.h"
#include "ottava/backend/fused.h"
#include "ottava/cast.h"

namespace ottava::fused {

void rope(const Context& context, const Matrix& input, const Matrix& cos, const Matrix& sin,
          const Matrix& out, bool backward) {
  require(cos.dtype == input.dtype && sin.dtype == input.dtype && out.dtype == input.dtype,
          "the cosines, the sines and the result must have the input's dtype");
  require(sin.rows == cos.rows && sin.cols == cos.cols, "the cosines and sines differ in shape");
  require(out.rows == input.rows && out.cols == input.cols && out.has_contiguous_rows(),
          "RoPE's result must be row-major, in its input's shape");
  if (!input) return;
  require(cos && cos.cols % 2 == 0 && input.cols % cos.cols == 0 && input.rows % cos.rows == 0,
          "cosines of shape (", cos.rows, ", ", cos.cols, ") do not tile an input of (", input.rows,
          ", ", input.cols, ") with heads of an even size");
  const ScratchMatrix rows[] = {with_contiguous_rows(context, input),
                                with_contiguous_rows(context, cos),
                                with_contiguous_rows(context, sin)};
  context.run(RopeJob{rows[0], rows[1], rows[2], out, backward});
}

}  // namespace ottava::fused
