// The factor that takes a block to or from scaled fp16.
#pragma once

#include "ottava/backend/comm.h"

namespace ottava {

OTTAVA_INLINE float block_multiplier(const ScaledFp16Job& job, E8M0 exponent) {
  const float scale = to_float(exponent) * job.room;
  return job.decode ? scale * job.factor : 1.0F / scale;
}

}  // namespace ottava
