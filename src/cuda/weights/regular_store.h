// PackedStore for the usual weight, in fewer instructions and with the same bits.
//
// It holds E4M3 without padding, and each run lies in one row of one block. An element travels in
// the top half of a word, as its code and then its remainder.
#pragma once

#include <optional>

#include "cuda/common/lines.h"
#include "cuda/optim/lanes.h"
#include "kernels/weights/packed_store.h"

namespace ottava::cuda {

template <PackedPass kPass>
class RegularPackedStore {
 public:
  static constexpr bool kSkipsMeasuring = kPass == PackedPass::kMeasure;

  static std::optional<RegularPackedStore> of(const PackedParameter& parameter) {
    const auto& [operand, remainder, dither] = parameter.weight;
    const int down = shift_of(operand.block.rows);
    const int across = shift_of(operand.block.cols);
    if (parameter.pass != kPass || operand.format != Format::kE4M3 || down < 0 ||
        across < shift_of(kRunLength) || operand.codes.row_stride != operand.codes.cols ||
        operand.codes.cols % kRunLength != 0 || parameter.weight.count() > INT32_MAX ||
        !is_aligned(operand.codes.data, kRunLength) || !is_aligned(remainder, kRunLength)) {
      return {};
    }
    RegularPackedStore result;
    result.codes_ = static_cast<uint8_t*>(operand.codes.data);
    result.remainders_ = remainder;
    result.exponents_ = parameter.exponents;
    result.scales_ = operand.scales;
    result.dither_ = dither;
    result.cols_ = static_cast<uint32_t>(operand.codes.cols);
    result.down_ = smaller(down, 31);
    result.across_ = smaller(across, 31);
    return result;
  }

  template <class Runs>
  OTTAVA_DEVICE void prefetch(optim::Extent extent) const {
    cuda::prefetch(codes_ + extent.first);
    cuda::prefetch(remainders_ + extent.first);
  }

  template <class Runs>
  OTTAVA_DEVICE void load(optim::Extent extent, optim::Floats<Runs>& values) const {
    const Bytes codes = read(codes_, extent);
    const Bytes remainders = read(remainders_, extent);
    const Place place = place_of(extent);
    const float scale =
        kSkipsMeasuring ? scales_.load(place.row, place.col) : Exponents{*word(place)}.old_scale();
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const uint32_t both =
          __byte_perm(remainders.words[i / 4], codes.words[i / 4], 0x4000 + i % 4 * 0x1100);
      const uint32_t lift = place.lift(i);
      const uint32_t steps = ((both & kCode) | ((both + lift) & ~kCode)) - lift;
      // The sign stays in its place, and the rest becomes a position among the codes.
      const float value = E4M3::magnitude_at(static_cast<int32_t>(steps) >> 4 & 0x87FFF000U);
      // Only the NaN code's 480 overflows here, and zero times infinity is NaN.
      values[i] = fmaf(value * 0x1.2p119F, 0.0F, value) * scale;
    }
  }

  template <class Runs>
  OTTAVA_DEVICE void store(optim::Extent extent, const optim::Floats<Runs>& values,
                           const optim::Seeds<Runs>& seeds) const {
    const Place place = place_of(extent);
    optim::Seeds<Runs> noises;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) noises[i] = noise(seeds[i], optim::Stream::kParameter);
    if constexpr (kSkipsMeasuring) {
      uint32_t amax = 0;
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        amax = larger(amax, Codec::rounded_magnitude(values[i], noises[i]));
      }
      Exponents::of(Codec::scale(amax), scales_.load(place.row, place.col)).raise(word(place));
    } else {
      const Exponents exponents{*word(place)};
      if (place.starts_block && exponents.differ()) {
        scales_.store(place.row, place.col, exponents.new_scale());
      }
      encode(extent, place, values.values, exponents.multiplier(), noises.values);
    }
  }

  template <class Runs, class Rule>
  [[nodiscard]] OTTAVA_DEVICE bool can_skip(const Rule& rule, optim::Extent extent) const {
    uint32_t tops = 0;
#pragma unroll
    for (const uint32_t four : read(codes_, extent).words) {
      tops = __vmaxu2(tops, __vmaxu2(four & 0x7F007F00U, four << 8 & 0x7F007F00U));
    }
    const Place place = place_of(extent);
    return Exponents::peek(word(place))
        .hold(larger(tops >> 24, tops >> 8 & 0xFF), scales_.load(place.row, place.col),
              rule.decay(), rule.template largest_step<Runs>(extent));
  }

 private:
  using Bytes = Vec<uint8_t, kRunLength>;
  using Codec = PackedCodec<E4M3>;

  static constexpr uint32_t kStep = 1U << 16;
  static constexpr uint32_t kCode = 0xFF000000U;
  static constexpr uint32_t kTopBits = 0x80808080U;

  struct Place {
    uint32_t row;  ///< the row and column of the run's block
    uint32_t col;
    bool starts_block;
    Dither::Line line;
    uint32_t first;  ///< the column of the run's first element

    /// The lane's lift, shifted to where a word holds the remainder.
    [[nodiscard]] OTTAVA_DEVICE uint32_t lift(int lane) const {
      return (line.lift(first + lane) >> 24) * kStep;
    }
  };

  OTTAVA_DEVICE static Bytes read(const uint8_t* bytes, optim::Extent extent) {
    assume_global(bytes);
    return cuda::load<kRunLength>(bytes + extent.first);
  }

  OTTAVA_DEVICE static uint32_t top_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return __byte_perm(__byte_perm(a, b, 0x73), __byte_perm(c, d, 0x73), 0x5410);
  }

  [[nodiscard]] OTTAVA_DEVICE Place place_of(optim::Extent extent) const {
    const auto first = static_cast<uint32_t>(extent.first);
    const uint32_t row = first / cols_;
    const uint32_t col = first % cols_;
    return {row >> down_, col >> across_,
            row >> down_ << down_ == row && col >> across_ << across_ == col, dither_.line(row),
            col};
  }

  [[nodiscard]] OTTAVA_DEVICE uint32_t* word(Place place) const {
    assume_global(exponents_);
    return exponents_ + (place.row * static_cast<uint32_t>(scales_.cols) + place.col);
  }

  OTTAVA_DEVICE void encode(optim::Extent extent, const Place& place,
                            const float (&values)[kRunLength], float multiplier,
                            const uint32_t (&noises)[kRunLength]) const {
    uint32_t both[kRunLength];
    float poison = 0.0F;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const uint32_t noisy = Codec::noisy_position(values[i], multiplier, noises[i]);
      const uint32_t steps = noisy << 4;
      both[i] = ((steps + place.lift(i)) & kCode) | (steps & ~kCode);
      poison = fmaf(values[i], 0.0F, poison);
    }
    if (poison != 0.0F) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        if (!is_finite(values[i])) both[i] = E4M3::non_finite_code(0) << 24;
      }
    }
    Bytes codes;
    Bytes remainders;
#pragma unroll
    for (int i = 0; i < kRunLength; i += 4) {
      const uint32_t low = __byte_perm(both[i], both[i + 1], 0x7362);
      const uint32_t high = __byte_perm(both[i + 2], both[i + 3], 0x7362);
      const uint32_t signs = top_bytes(bits_of(values[i]), bits_of(values[i + 1]),
                                       bits_of(values[i + 2]), bits_of(values[i + 3]));
      codes.words[i / 4] = __byte_perm(low, high, 0x7632) | (signs & kTopBits);
      remainders.words[i / 4] = __byte_perm(low, high, 0x5410);
    }
    assume_global(codes_);
    assume_global(remainders_);
    cuda::store(codes_ + extent.first, codes);
    cuda::store(remainders_ + extent.first, remainders);
  }

  uint8_t* codes_ = nullptr;
  uint8_t* remainders_ = nullptr;
  uint32_t* exponents_ = nullptr;
  Matrix scales_;
  Dither dither_;
  uint32_t cols_ = 0;
  int down_ = 0;  ///< the blocks' sides as shifts
  int across_ = 0;
};

}  // namespace ottava::cuda
