// Counter-based randomness: a function of (parameter, step, element) and of nothing else, so it is
// the same on every device, thread count and replica, and after a resume.
#pragma once

#include "ottava/bits.h"

namespace ottava::optim {

/// Where a tensor's random numbers come from. Replicas must agree on both fields.
struct NoiseSource {
  uint64_t identity = 0;  ///< of the parameter
  uint32_t offset = 0;    ///< of this shard's first element in the parameter, modulo 2^32
};

/// Each rounding of an element draws from its own stream. The values are odd multipliers.
enum class Stream : uint32_t {
  kParameter = 0x735A2D97U,
  kFirstMoment = 0x846CA68BU,
  kSecondMoment = 0xC2B2AE35U,
};

/// The noise under which stochastic rounding goes to the nearest value.
inline constexpr uint32_t kNoNoise = 0x80000000U;

inline constexpr uint32_t kGoldenRatio = 0x9E3779B9U;

/// What all elements of a tensor share in one step: SplitMix64's finaliser of step and identity.
OTTAVA_INLINE uint32_t noise_key(NoiseSource source, uint64_t step) {
  uint64_t state = step * 0x9E3779B97F4A7C15U + source.identity;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9U;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBU;
  return static_cast<uint32_t>(state >> 32) + source.offset * kGoldenRatio;
}

/// A multiply-xorshift hash of an element's index, up to the last multiplication.
OTTAVA_INLINE uint32_t noise_seed(uint32_t key, uint32_t element) {
  const uint32_t state = key + element * kGoldenRatio;
  return state ^ (state >> 16);
}

/// Uniform over 32 bits. Roundings use the top bits, which are the well-mixed ones.
OTTAVA_INLINE uint32_t noise(uint32_t seed, Stream stream) {
  return seed * static_cast<uint32_t>(stream);
}

}  // namespace ottava::optim
