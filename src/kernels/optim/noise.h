// Counter-based randomness, for stochastic rounding.
//
// In an update it is a function of an element's step count, index, gradient and weight. Replicas
// share all four, and so does a resumed run, on any device and thread count. A new optimizer
// repeats the step counts, so without the last two it would round each element the same way in
// every round, and the errors would add up instead of cancelling.
#pragma once

#include "ottava/bits.h"

namespace ottava::optim {

/// Each rounding of an element draws from its own stream. The values are odd multipliers.
enum class Stream : uint32_t {
  kParameter = 0x735A2D97U,
  kFirstMoment = 0x846CA68BU,
  kSecondMoment = 0xC2B2AE35U,
};

/// The noise under which stochastic rounding goes to the nearest value.
inline constexpr uint32_t kNoNoise = 0x80000000U;

inline constexpr uint32_t kGoldenRatio = 0x9E3779B9U;

/// What all elements of a tensor share: SplitMix64's finaliser of a counter, such as the step.
/// `offset` is the index of a shard's first element in the whole tensor, modulo 2^32.
OTTAVA_INLINE uint32_t noise_key(uint64_t counter, uint32_t offset = 0) {
  uint64_t state = counter * 0x9E3779B97F4A7C15U;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9U;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBU;
  return static_cast<uint32_t>(state >> 32) + offset * kGoldenRatio;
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
