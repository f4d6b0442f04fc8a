// Casting a matrix that is spread over ranks, to the codes that one process would get.
//
// Each rank measures its part, the caller takes the largest of the ranks' results, and each rank
// casts its part with those. Amaxes and scales order as unsigned integers, with NaN on top.
#pragma once

#include "ottava/context.h"
#include "ottava/quantized.h"

namespace ottava {

/// Writes what `cast` takes as CastOptions::basis and basis_t, in one read of `input`. Under one
/// scale, `basis_t` is absent, and a delayed `history` gives the basis if it fits the input.
void measure_bases(const Context& context, const Matrix& input, const CastSpec& spec,
                   const float* history, const Matrix& basis, const Matrix& basis_t);

/// One rank's window of a larger matrix. It need not align with blocks, and may be empty.
struct Shard {
  Matrix values;  ///< with contiguous rows
  int64_t first_row = 0;
  int64_t first_col = 0;
  const int32_t* skip = nullptr;  ///< a device flag: when it is set, results are left alone
};

/// `scales` has one element, fp32 or E8M0, for each block of the whole matrix. Writes those of
/// the blocks that the shard meets, as if the rest of the matrix were zero.
void propose_scales(const Context& context, const Shard& shard, const CastSpec& spec,
                    const Matrix& scales);

/// Writes the shard's codes, with contiguous rows, under the whole matrix's `scales`.
void cast_shard(const Context& context, const Shard& shard, const CastSpec& spec,
                const Matrix& scales, const Matrix& codes);

}  // namespace ottava
