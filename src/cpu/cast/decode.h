// Decoding a part of a matrix on the calling thread.
#pragma once

#include "cpu/common/tile.h"
#include "ottava/backend/jobs.h"

namespace ottava::cpu {

inline constexpr int64_t kMaxDecodedRows = 32;

/// Decodes `tile` of the job's input to the top left of `job.out`. The tile is not empty, has at
/// most kMaxDecodedRows rows and kMaxTileCols columns, and starts at a multiple of 32 columns.
void decode_part(const DecodeJob& job, Tile tile);

}  // namespace ottava::cpu
