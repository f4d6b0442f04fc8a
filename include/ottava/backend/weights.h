// The jobs behind cached and packed weights, under the rules of jobs.h.
#pragma once

#include "ottava/backend/optim.h"
#include "ottava/cache.h"
#include "ottava/packing.h"

namespace ottava {

/// Sets *current to whether the cached operand is up to date, counts the use, and stamps it.
struct CacheLookupJob : CacheLookup {
  static constexpr const char* kName = "look up cached operand";
};

/// A block's scale depends on all its new values, so a write to a packed weight takes two passes
/// over the same values and noise. The first only finds the scales. The second rounds and stores.
enum class PackedPass : uint8_t { kMeasure, kStore };

/// A packed weight in one pass of a write. To be read, it needs only `weight`.
struct PackedParameter {
  Packed weight;
  /// Scratch that the first pass leaves for the second: a word for each block, row by row, all zero
  /// at first.
  uint32_t* exponents = nullptr;
  PackedPass pass = PackedPass::kMeasure;
};

namespace optim {
template <>
inline constexpr const char* kUpdateJobName<PackedParameter> = "update packed parameters";
}  // namespace optim

/// One pass of `pack`.
struct PackJob {
  static constexpr const char* kName = "pack weight";
  optim::Dense values;
  PackedParameter out;  ///< not empty, and with a remainder
  const uint32_t* key = nullptr;
};

/// See `unpack`.
struct UnpackJob {
  static constexpr const char* kName = "unpack weight";
  PackedParameter input;
  optim::Dense values;
  Reading reading;  ///< not empty
};

}  // namespace ottava
