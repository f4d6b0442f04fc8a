// Whether a cached operand is up to date.
#pragma once

#include "ottava/backend/weights.h"

namespace ottava {

/// Counts a use and stamps the operand. After a miss, the cast that follows makes the stamp true.
OTTAVA_INLINE void look_up_cache(const CacheLookup& lookup) {
  const int64_t clock = *lookup.clock;
  CacheVersion& version = *lookup.version;
  const bool current = clock > 0 && version.stamp == clock;
  version.stamp = clock;
  version.hits += current ? 1 : 0;
  version.misses += current ? 0 : 1;
  *lookup.current = current ? 1 : 0;
}

}  // namespace ottava
