// Reading and writing one run of a parameter's moments.
//
// With codecs, the second moment is held as its root, which needs half the range. The first is held
// in units of that root's power of two. Adam divides one by the other, so each element then has the
// precision that its update needs, however much larger its neighbours in the block are.
#pragma once

#include <cmath>

#include "kernels/optim/run.h"
#include "kernels/optim/states.h"

namespace ottava::optim {

/// Stands in for Seeds where values are rounded to nearest.
struct Nearest {};

template <int Count>
OTTAVA_INLINE uint32_t noise_at(const Run<uint32_t, Count>& seeds, int lane, Stream stream) {
  return noise(seeds[lane], stream);
}

OTTAVA_INLINE uint32_t noise_at(Nearest /*seeds*/, int /*lane*/, Stream /*stream*/) {
  return kNoNoise;
}

template <class S, class Lanes>
class MomentRun {
 public:
  OTTAVA_INLINE MomentRun(void* buffer, MomentOffsets<S> offsets, Extent extent)
      : buffer_(static_cast<std::byte*>(buffer)), offsets_(offsets), extent_(extent) {}

  /// A second moment is held as its root under codecs, and as itself in fp32. These three convert.
  OTTAVA_INLINE static float hold(float square, float root, uint32_t lowest = kLowestRoot) {
    if constexpr (!kHasCodecs<S>) return square;
    const uint32_t bits = bits_of(root);
    return float_of(bits < lowest ? 0 : smaller(bits, uint32_t{kHighestRoot}));
  }
  OTTAVA_INLINE static float square_of(float held) { return kHasCodecs<S> ? held * held : held; }
  OTTAVA_INLINE static float root_of(float held) { return kHasCodecs<S> ? held : sqrtf(held); }

  /// The first moment, and the second as it is held.
  OTTAVA_INLINE void load(Floats<Lanes>& first, Floats<Lanes>& second) const {
    if constexpr (kHasCodecs<S>) {
      // Both reads are under way before either is decoded.
      const auto first_codes = read_codes<typename S::First>(Moment::kFirst);
      const auto second_codes = read_codes<typename S::Second>(Moment::kSecond);
      decode(second_codes, second);
      decode(first_codes, first);
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) first[i] *= float_of(unit_bits(second[i]));
    } else {
      first = Lanes::read_padded(elements<float>(Moment::kFirst), extent_.count);
      second = Lanes::read_padded(elements<float>(Moment::kSecond), extent_.count);
    }
  }

  OTTAVA_INLINE void load_peak(Floats<Lanes>& peak) const {
    if constexpr (kHasCodecs<S>) {
      decode(read_codes<typename S::Second>(Moment::kPeak), peak);
    } else {
      peak = Lanes::read_padded(elements<float>(Moment::kPeak), extent_.count);
    }
  }

  /// Rounds and writes both moments, and uses its arguments as scratch.
  template <class Noise>
  OTTAVA_INLINE void store(Floats<Lanes>& first, Floats<Lanes>& second, const Noise& seeds) const {
    if constexpr (kHasCodecs<S>) {
      write_codes<typename S::Second>(Moment::kSecond, second, seeds, Stream::kSecondMoment);
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        first[i] *= float_of(2 * power_of_two_bits(0) - unit_bits(second[i]));
      }
      write_codes<typename S::First>(Moment::kFirst, first, seeds, Stream::kFirstMoment);
    } else {
      Lanes::write_padded(elements<float>(Moment::kFirst), first, extent_.count);
      Lanes::write_padded(elements<float>(Moment::kSecond), second, extent_.count);
    }
  }

  /// The same for AMSGrad's maximum. It takes the second moment's noise, so the two round alike.
  template <class Noise>
  OTTAVA_INLINE void store_peak(Floats<Lanes>& peak, const Noise& seeds) const {
    if constexpr (kHasCodecs<S>) {
      write_codes<typename S::Second>(Moment::kPeak, peak, seeds, Stream::kSecondMoment);
    } else {
      Lanes::write_padded(elements<float>(Moment::kPeak), peak, extent_.count);
    }
  }

 private:
  // A run holds one or more whole blocks, or a part of one.
  static constexpr int kPart = smaller(Lanes::kCount, S::kBlock);
  static constexpr int kParts = Lanes::kCount / kPart;

  // Codes are worked on at the width of their values, so that both fill a vector alike.
  using Words = Run<uint32_t, Lanes::kCount>;

  template <class Codec>
  struct Coded {
    Run<uint8_t, Lanes::kCount> codes;
    Run<typename Codec::Scale, kParts> scales;
  };

  OTTAVA_INLINE static uint32_t unit_bits(float root) {
    return larger(bits_of(root) & kInfinityBits, uint32_t{kLowestRoot});
  }

  template <class T>
  [[nodiscard]] OTTAVA_INLINE T* elements(Moment moment) const {
    std::byte* start = buffer_ + offsets_.elements_at(static_cast<int>(moment));
    return reinterpret_cast<T*>(start) + extent_.first;
  }

  template <class Codec>
  [[nodiscard]] OTTAVA_INLINE typename Codec::Scale* scales(Moment moment) const {
    std::byte* start = buffer_ + offsets_.scales_at(static_cast<int>(moment));
    return reinterpret_cast<typename Codec::Scale*>(start) +
           static_cast<uint64_t>(extent_.first) / S::kBlock;
  }

  template <class Codec>
  [[nodiscard]] OTTAVA_INLINE Coded<Codec> read_codes(Moment moment) const {
    // Both members are given whole: for `{}`, GCC would first clear the codes as well.
    Run<typename Codec::Scale, kParts> found{};
    for (int part = 0; part < kParts; ++part) {
      if (part * kPart < extent_.count) found[part] = scales<Codec>(moment)[part];
    }
    return {Lanes::read_padded(elements<uint8_t>(moment), extent_.count), found};
  }

  template <class Codec>
  OTTAVA_INLINE static void decode(const Coded<Codec>& coded, Floats<Lanes>& values) {
    Words words;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) words[i] = coded.codes[i];
    for (int part = 0; part < kParts; ++part) {
      const Codec codec(coded.scales[part]);
      OTTAVA_EACH_LANE
      for (int i = 0; i < kPart; ++i)
        values[part * kPart + i] = codec.decode(words[part * kPart + i]);
    }
  }

  template <class Codec>
  OTTAVA_INLINE static typename Codec::Scale fit(const float* values) {
    uint32_t top = 0;
    uint32_t under_lowest = ~0U;  // zero wraps around, and so is left out
    OTTAVA_EACH_LANE
    for (int i = 0; i < kPart; ++i) {
      top = larger(top, magnitude_bits(values[i]));
      under_lowest = smaller(under_lowest, bits_of(values[i]) - 1);
    }
    const uint32_t lowest = Codec::kNeedsLowest ? Lanes::block_min(under_lowest) + 1 : 0;
    return Codec::fit(Lanes::block_max(top), lowest);
  }

  /// Leaves in the second moment's `values` what their codes stand for.
  template <class Codec, class Noise>
  OTTAVA_INLINE void write_codes(Moment moment, Floats<Lanes>& values, const Noise& seeds,
                                 Stream stream) const {
    Run<typename Codec::Scale, kParts> fitted;
    for (int part = 0; part < kParts; ++part) {
      fitted[part] = fit<Codec>(&values[part * kPart]);
      if (Lanes::leads_block() && part * kPart < extent_.count) {
        scales<Codec>(moment)[part] = fitted[part];
      }
    }
    Words words;
    for (int part = 0; part < kParts; ++part) {
      const Codec codec(fitted[part]);
      OTTAVA_EACH_LANE
      for (int i = 0; i < kPart; ++i) {
        const int lane = part * kPart + i;
        const Rounded rounded = codec.encode(values[lane], noise_at(seeds, lane, stream));
        words[lane] = rounded.code;
        if (moment == Moment::kSecond) values[lane] = rounded.value;
      }
    }
    Run<uint8_t, Lanes::kCount> codes;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) codes[i] = static_cast<uint8_t>(words[i]);
    Lanes::write_padded(elements<uint8_t>(moment), codes, extent_.count);
  }

  std::byte* buffer_;
  MomentOffsets<S> offsets_;
  Extent extent_;
};

/// Where a run of one moment lies among the fp32 values.
OTTAVA_INLINE float* values_of(const MomentValues& moments, Moment moment, Extent extent) {
  return moments.values + static_cast<int>(moment) * moments.count + extent.first;
}

template <class S, class Lanes>
OTTAVA_INLINE void decode_run(const MomentValues& moments, int64_t first) {
  const Extent extent = Extent::at<Lanes>(first, moments.count);
  const MomentRun<S, Lanes> stored(moments.buffer, {moments.count, moments.amsgrad}, extent);
  Floats<Lanes> mean;
  Floats<Lanes> held;
  stored.load(mean, held);
  Lanes::write(values_of(moments, Moment::kFirst, extent), mean, extent.count);
  for (int moment = 1; moment < moment_count(moments.amsgrad); ++moment) {
    if (static_cast<Moment>(moment) == Moment::kPeak) stored.load_peak(held);
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) held[i] = stored.square_of(held[i]);
    Lanes::write(values_of(moments, static_cast<Moment>(moment), extent), held, extent.count);
  }
}

template <class S, class Lanes>
OTTAVA_INLINE void encode_run(const MomentValues& moments, int64_t first) {
  constexpr uint32_t kRoundedDown = kLowestRoot - (1U << 23);  // decode_run can give this
  const Extent extent = Extent::at<Lanes>(first, moments.count);
  const MomentRun<S, Lanes> stored(moments.buffer, {moments.count, moments.amsgrad}, extent);
  for (int moment = 1; moment < moment_count(moments.amsgrad); ++moment) {
    auto held = Lanes::read(values_of(moments, static_cast<Moment>(moment), extent), extent.count);
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      held[i] = stored.hold(held[i], sqrtf(fabsf(held[i])), kRoundedDown);
    }
    if (static_cast<Moment>(moment) == Moment::kPeak) return stored.store_peak(held, Nearest{});
    auto mean = Lanes::read(values_of(moments, Moment::kFirst, extent), extent.count);
    stored.store(mean, held, Nearest{});
  }
}

}  // namespace ottava::optim
