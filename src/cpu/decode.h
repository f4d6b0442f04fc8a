// Decoding a part of a matrix on the calling thread.
#pragma once

#include "cpu/tile.h"
#include "ottava/jobs.h"

namespace ottava::cpu {

/// Decodes `tile` of the job's input, at most kMaxTileCols wide, to the top left of `job.out`.
void decode_part(const DecodeJob& job, Tile tile);

}  // namespace ottava::cpu
