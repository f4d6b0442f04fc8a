// What the first pass of a write to a packed weight leaves for the second, for one block.
#pragma once

#include <atomic>
#include <cmath>

#include "kernels/weights/packed_codec.h"

namespace ottava {

/// The new scale's exponent in the second byte, and the old one's in the first, where the second
/// pass finds it while other threads replace the weight's own. Zero at first.
struct Exponents {
  uint32_t word;

  OTTAVA_INLINE static Exponents of(float new_scale, float old_scale) {
    return {bits_of(new_scale) >> 23 << 8 | bits_of(old_scale) >> 23};
  }

  [[nodiscard]] OTTAVA_INLINE float old_scale() const { return float_of((word & 0xFF) << 23); }
  [[nodiscard]] OTTAVA_INLINE float new_scale() const { return float_of(word >> 8 << 23); }
  [[nodiscard]] OTTAVA_INLINE bool differ() const { return word >> 8 != (word & 0xFF); }
  [[nodiscard]] OTTAVA_INLINE float multiplier() const {
    return float_of(2 * power_of_two_bits(0) - bits_of(new_scale()));
  }

  /// Whether the new scale suffices for E4M3 codes up to `top` under `scale`, after any update
  /// that multiplies them by `decay` and moves them by at most `step`.
  [[nodiscard]] OTTAVA_INLINE bool hold(uint32_t top, float scale, float decay, float step) const {
    constexpr float kRoundingMargin = 1.01F;
    using Codec = PackedCodec<E4M3>;
    const float kept = Codec::decode({top, UINT8_MAX}, 0) * fabsf(decay);
    const float reach = (kept * scale + step) * kRoundingMargin;
    return bits_of(Codec::scale(bits_of(reach))) <= bits_of(new_scale());
  }

  /// Reads a word that other threads may be raising.
  OTTAVA_INLINE static Exponents peek(uint32_t* shared) {
#if defined(__CUDA_ARCH__)
    return {__ldcg(shared)};
#else
    return {std::atomic_ref<uint32_t>(*shared).load(std::memory_order_relaxed)};
#endif
  }

  /// Most runs find their block's word high enough, and so never write.
  OTTAVA_INLINE void raise(uint32_t* shared) const {
#if defined(__CUDA_ARCH__)
    if (peek(shared).word < word) atomicMax(shared, word);
#else
    const std::atomic_ref<uint32_t> atomic(*shared);
    uint32_t seen = atomic.load(std::memory_order_relaxed);
    while (seen < word && !atomic.compare_exchange_weak(seen, word, std::memory_order_relaxed)) {
    }
#endif
  }
};

}  // namespace ottava
