// A cached operand: a weight's cast, which is made again only after the weight has changed.
//
// Each write to the weight advances its clock. Suppose the clock reads 7 and the operand's stamp is
// 6: `refresh` casts, and stamps it 7. Later calls find 7 on both and cast nothing. The device
// makes that comparison, so the answer is also right in compiled code and in CUDA graphs.
#pragma once

#include "ottava/cast.h"

namespace ottava {

/// Which version of the weight a cached operand holds. It is in the device's memory, zero at first.
struct CacheVersion {
  int64_t stamp;  ///< the clock's value at the last cast
  int64_t hits;
  int64_t misses;
};

/// Where the device finds out whether a cached operand is up to date.
struct CacheLookup {
  /// Not positive while the weight can be written unseen, which makes every lookup a miss.
  const int64_t* clock;
  CacheVersion* version;
  int32_t* current;  ///< receives 1 for a hit and 0 for a miss
};

/// Casts `input` into `cached`, unless that is up to date.
void refresh(const Context& context, const Matrix& input, const CastSpec& spec,
             const Quantized& cached, const CacheLookup& lookup);

}  // namespace ottava
