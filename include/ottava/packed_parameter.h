// A packed weight as the optimizer's runs (see optim/run.h) read and write it.
//
// A block's scale depends on all its new values, so a write takes two passes over the same values
// and noise. The first only finds the scales. The second rounds, once, and stores.
#pragma once

#include <atomic>

#include "ottava/optim/run.h"
#include "ottava/packed.h"

namespace ottava::optim {

enum class PackedPass : uint8_t { kMeasure, kStore };

struct PackedParameter {
  static constexpr const char* kUpdateJob = "update packed parameters";

  Packed weight;
  /// For writing: a word for each block, row by row, zero at first. Measuring leaves the new
  /// scale's exponent in its second byte and the old one's in its first, where the second pass
  /// finds it while other threads replace the weight's own.
  uint32_t* exponents = nullptr;
  PackedPass pass = PackedPass::kMeasure;

  template <class Lanes>
  OTTAVA_INLINE void prefetch(Extent extent) const {
    if (extent.count == 0 || weight.remainder == nullptr) return;
    Lanes::prefetch(weight.remainder + extent.first);
    if (is_flat()) Lanes::prefetch(weight.operand.codes.at<uint8_t>(0, extent.first));
  }

  template <class Lanes>
  OTTAVA_INLINE void load(Extent extent, Floats<Lanes>& values) const {
    const Place start = place_of(extent);
    const Bytes<Lanes> codes = read_codes<Lanes>(extent, start);
    const Bytes<Lanes> remainders =
        weight.remainder == nullptr ? Bytes<Lanes>{}
                                    : Lanes::read(weight.remainder + extent.first, extent.count);
    spread<Lanes>(extent, start, values, [&](const Piece& piece) {
      return pass == PackedPass::kStore ? float_of((*word(piece) & 0xFF) << 23) : scale(piece);
    });
    with_codec([&]<class Codec>(Codec) {
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        values[i] *= Codec::decode({codes[i], static_cast<int8_t>(remainders[i])});
      }
    });
  }

  template <class Lanes>
  OTTAVA_INLINE void store(Extent extent, const Floats<Lanes>& values,
                           const Seeds<Lanes>& seeds) const {
    Seeds<Lanes> noises;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) noises[i] = noise(seeds[i], Stream::kParameter);
    round_and_store<Lanes>(extent, values, noises);
  }

  template <class Lanes>
  OTTAVA_INLINE void round_and_store(Extent extent, const Floats<Lanes>& values,
                                     const Seeds<Lanes>& noises) const {
    if (pass == PackedPass::kMeasure) return measure<Lanes>(extent, values, noises);
    const Place start = place_of(extent);
    Floats<Lanes> multipliers;
    spread<Lanes>(extent, start, multipliers, [&](const Piece& piece) {
      const uint32_t both = *word(piece);
      const uint32_t bits = both >> 8 << 23;
      if (piece.starts_block && both >> 8 != (both & 0xFF)) {
        weight.operand.scales.store(piece.block_row, piece.block_col, float_of(bits));
      }
      return float_of(2 * power_of_two_bits(0) - bits);
    });
    Bytes<Lanes> codes;
    Bytes<Lanes> remainders;
    with_codec([&]<class Codec>(Codec) {
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        const PackedPair pair = Codec::encode(values[i], multipliers[i], noises[i]);
        codes[i] = static_cast<uint8_t>(pair.code);
        remainders[i] = static_cast<uint8_t>(pair.remainder);
      }
    });
    write_codes<Lanes>(extent, start, codes);
    Lanes::write(weight.remainder + extent.first, remainders, extent.count);
  }

 private:
  template <class Lanes>
  using Bytes = Run<uint8_t, Lanes::kCount>;

  template <class Lanes>
  static constexpr bool kInRegisters = Lanes::kCount <= 16;

  struct Place {
    int64_t row;
    int64_t col;
  };

  /// The lanes of a run that lie in one row of one block.
  struct Piece {
    int begin;
    int end;
    int64_t block_row;
    int64_t block_col;
    bool starts_block;
  };

  template <class Body>
  OTTAVA_INLINE void with_codec(const Body& body) const {
    if (weight.operand.format == Format::kE4M3) return body(PackedCodec<E4M3>{});
    if (weight.operand.format == Format::kE5M2) return body(PackedCodec<E5M2>{});
    body(PackedCodec<HiF8>{});
  }

  [[nodiscard]] OTTAVA_INLINE bool is_flat() const {
    return weight.operand.codes.row_stride == weight.operand.codes.cols;
  }

  [[nodiscard]] OTTAVA_INLINE Place place_of(Extent extent) const {
    if (extent.count == 0) return {0, 0};
    const int64_t row = extent.first / weight.operand.codes.cols;
    return {row, extent.first - row * weight.operand.codes.cols};
  }

  [[nodiscard]] OTTAVA_INLINE uint32_t* word(const Piece& piece) const {
    return exponents + piece.block_row * weight.operand.scales.cols + piece.block_col;
  }

  [[nodiscard]] OTTAVA_INLINE float scale(const Piece& piece) const {
    return weight.operand.scales.load(piece.block_row, piece.block_col);
  }

  template <class Body>
  OTTAVA_INLINE void for_each_piece(Extent extent, Place at, const Body& body) const {
    const Block block = weight.operand.block;
    const int64_t cols = weight.operand.codes.cols;
    int64_t block_row = block.rows == 1 ? at.row : Block::index(block.rows, at.row);
    int64_t block_col = Block::index(block.cols, at.col);
    for (int begin = 0; begin < extent.count;) {
      const int64_t last =
          block.cols == Block::kWhole ? cols : smaller((block_col + 1) * block.cols, cols);
      const int end =
          begin + static_cast<int>(smaller<int64_t>(last - at.col, extent.count - begin));
      const bool starts = at.row == block_row * block.rows && at.col == block_col * block.cols;
      body(Piece{begin, end, block_row, block_col, starts});
      begin = end;
      at.col = last;
      ++block_col;
      if (last < cols) continue;
      at = {at.row + 1, 0};
      block_col = 0;
      if (at.row == (block_row + 1) * block.rows) ++block_row;
    }
  }

  /// A GPU thread's short run stays in registers only if each lane's index is a constant.
  template <class Lanes, class Body>
  OTTAVA_INLINE static void for_each_lane(const Piece piece, const Body& body) {
    if constexpr (kInRegisters<Lanes>) {
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        if (i >= piece.begin && i < piece.end) body(i);
      }
    } else {
      for (int i = piece.begin; i < piece.end; ++i) body(i);
    }
  }

  /// Gives each lane the value of its piece.
  template <class Lanes, class Value>
  OTTAVA_INLINE void spread(Extent extent, Place start, Floats<Lanes>& lanes,
                            const Value& value_of) const {
    if (kInRegisters<Lanes> || extent.count < Lanes::kCount) lanes = {};
    for_each_piece(extent, start, [&](const Piece& piece) {
      const float value = value_of(piece);
      for_each_lane<Lanes>(piece, [&](int i) { lanes[i] = value; });
    });
  }

  template <class Lanes>
  OTTAVA_INLINE void measure(Extent extent, const Floats<Lanes>& values,
                             const Seeds<Lanes>& noises) const {
    with_codec([&]<class Codec>(Codec) {
      Run<uint32_t, Lanes::kCount> magnitudes;
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        magnitudes[i] = Codec::rounded_magnitude(values[i], noises[i]);
      }
      for_each_piece(extent, place_of(extent), [&](const Piece& piece) {
        uint32_t amax = 0;
        for_each_lane<Lanes>(piece, [&](int i) { amax = larger(amax, magnitudes[i]); });
        raise(word(piece), bits_of(Codec::scale(amax)) >> 23 << 8 | bits_of(scale(piece)) >> 23);
      });
    });
  }

  /// Most pieces find their block's word high enough, and so never write.
  OTTAVA_INLINE static void raise(uint32_t* word, uint32_t value) {
#if defined(__CUDA_ARCH__)
    if (*word < value) atomicMax(word, value);
#else
    const std::atomic_ref<uint32_t> shared(*word);
    uint32_t seen = shared.load(std::memory_order_relaxed);
    while (seen < value && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
    }
#endif
  }

  [[nodiscard]] OTTAVA_INLINE bool has_contiguous_codes(Extent extent, Place start) const {
    return is_flat() || start.col + extent.count <= weight.operand.codes.cols;
  }

  /// Calls `body(lane, code)` for a run that crosses the padding at the end of a row.
  template <class Lanes, class Body>
  OTTAVA_INLINE void for_each_code(Extent extent, Place at, const Body& body) const {
    const Matrix& codes = weight.operand.codes;
    auto* row = codes.at<uint8_t>(at.row, 0);
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      if (i >= extent.count) continue;
      if (at.col == codes.cols) {
        row += codes.row_stride;
        at.col = 0;
      }
      body(i, row[at.col++]);
    }
  }

  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE Bytes<Lanes> read_codes(Extent extent, Place start) const {
    if (has_contiguous_codes(extent, start)) {
      return Lanes::read(weight.operand.codes.at<uint8_t>(start.row, start.col), extent.count);
    }
    Bytes<Lanes> codes{};
    for_each_code<Lanes>(extent, start, [&](int lane, uint8_t code) { codes[lane] = code; });
    return codes;
  }

  template <class Lanes>
  OTTAVA_INLINE void write_codes(Extent extent, Place start, const Bytes<Lanes>& codes) const {
    if (has_contiguous_codes(extent, start)) {
      return Lanes::write(weight.operand.codes.at<uint8_t>(start.row, start.col), codes,
                          extent.count);
    }
    for_each_code<Lanes>(extent, start, [&](int lane, uint8_t& code) { code = codes[lane]; });
  }
};

}  // namespace ottava::optim
