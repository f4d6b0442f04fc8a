// The store (see kernels/optim/update.h) of a packed weight.
//
// A write takes a measure pass, which finds each block's new scale, and a pass that rounds once and
// stores. Suppose a block's largest value grows from 440 to 450 under a scale of one, past E4M3's
// 448. The measure pass raises the block's Exponents to a scale of two. The second pass then
// decodes every element under the old scale, repeats its update, and encodes it under the new one.
//
// The measure pass has little to do. A run that holds whole blocks finds their scales as it stores,
// and most runs of a large block lie too far under its largest value to matter.
#pragma once

#include "kernels/cast/formats.h"
#include "kernels/optim/run.h"
#include "kernels/weights/exponents.h"
#include "ottava/backend/weights.h"

namespace ottava {

struct PackedStore : PackedParameter {
  using Extent = optim::Extent;
  template <class Lanes>
  using Floats = optim::Floats<Lanes>;
  template <class Lanes>
  using Seeds = optim::Seeds<Lanes>;

  static constexpr bool kSkipsMeasuring = true;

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
    const bool replacing = pass == PackedPass::kStore && !holds_whole_blocks<Lanes>();
    spread<Lanes>(extent, start, values, [&](const Piece& piece) {
      return replacing ? Exponents{*word(piece)}.old_scale() : scale(piece);
    });
    const Seeds<Lanes> lifts = lifts_of<Lanes>(extent, start);
    with_codec([&]<class Codec>(Codec) OTTAVA_INLINE_LAMBDA {
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        values[i] *= Codec::decode({codes[i], remainders[i]}, lifts[i]);
      }
    });
  }

  /// Whether each run finds its own scales, which leaves nothing to measure first.
  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE bool holds_whole_blocks() const {
    return Lanes::kCount % kMxBlock == 0 && weight.operand.block.rows == 1 &&
           weight.operand.block.cols == kMxBlock && weight.operand.codes.cols % kMxBlock == 0;
  }

  /// Whether no update of this run could raise a scale above what has been measured so far.
  template <class Lanes, class Rule>
  [[nodiscard]] OTTAVA_INLINE bool can_skip(const Rule& rule, Extent extent) const {
    if (holds_whole_blocks<Lanes>()) return true;
    if (weight.operand.format != Format::kE4M3) return false;  // `hold` knows only E4M3
    const Place start = place_of(extent);
    const Bytes<Lanes> codes = read_codes<Lanes>(extent, start);
    uint8_t top = 0;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) top = larger<uint8_t>(top, codes[i] & 0x7F);
    const float step = rule.template largest_step<Lanes>(extent);
    bool skip = true;
    for_each_piece(extent, start, [&](const Piece& piece) {
      skip = skip && Exponents::peek(word(piece)).hold(top, scale(piece), rule.decay(), step);
    });
    return skip;
  }

  template <class Lanes>
  OTTAVA_INLINE void store(Extent extent, const Floats<Lanes>& values,
                           const Seeds<Lanes>& seeds) const {
    Seeds<Lanes> noises;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i)
      noises[i] = optim::noise(seeds[i], optim::Stream::kParameter);
    round_and_store<Lanes>(extent, values, noises);
  }

  template <class Lanes>
  OTTAVA_INLINE void round_and_store(Extent extent, const Floats<Lanes>& values,
                                     const Seeds<Lanes>& noises) const {
    const Place start = place_of(extent);
    Floats<Lanes> multipliers;
    if (pass == PackedPass::kMeasure) {
      return measure<Lanes>(extent, start, values, noises,
                            [&](const Piece& piece, Exponents both) { both.raise(word(piece)); });
    }
    if (holds_whole_blocks<Lanes>()) {
      if (extent.count < Lanes::kCount) multipliers = {};
      measure<Lanes>(extent, start, values, noises,
                     [&](const Piece& piece, Exponents both) OTTAVA_INLINE_LAMBDA {
                       fill<Lanes>(piece, multipliers, rescale(piece, both));
                     });
    } else {
      spread<Lanes>(extent, start, multipliers,
                    [&](const Piece& piece) { return rescale(piece, {*word(piece)}); });
    }
    Bytes<Lanes> codes;
    Bytes<Lanes> remainders;
    const Seeds<Lanes> lifts = lifts_of<Lanes>(extent, start);
    with_codec([&]<class Codec>(Codec) OTTAVA_INLINE_LAMBDA {
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        const PackedPair pair = Codec::encode(values[i], multipliers[i], noises[i], lifts[i]);
        codes[i] = static_cast<uint8_t>(pair.code);
        remainders[i] = static_cast<uint8_t>(pair.remainder);
      }
    });
    write_codes<Lanes>(extent, start, codes);
    Lanes::write(weight.remainder + extent.first, remainders, extent.count);
  }

 private:
  static constexpr int kMxBlock = 32;

  template <class Lanes>
  using Bytes = optim::Run<uint8_t, Lanes::kCount>;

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
    with_format_in_kernel(weight.operand.format,
                          [&]<class F>(F) OTTAVA_INLINE_LAMBDA { body(PackedCodec<F>{}); });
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
    } else if (piece.end - piece.begin == kMxBlock) {  // a known length needs no loop for the rest
      OTTAVA_EACH_LANE
      for (int i = 0; i < kMxBlock; ++i) body(piece.begin + i);
    } else {
      for (int i = piece.begin; i < piece.end; ++i) body(i);
    }
  }

  template <class Lanes>
  [[nodiscard]] OTTAVA_INLINE Seeds<Lanes> lifts_of(Extent extent, Place at) const {
    Seeds<Lanes> lifts;
    if (kInRegisters<Lanes> || extent.count < Lanes::kCount) lifts = {};
    for (int begin = 0; begin < extent.count; at = {at.row + 1, 0}) {
      const int64_t left = weight.operand.codes.cols - at.col;
      const int end = begin + static_cast<int>(smaller<int64_t>(left, extent.count - begin));
      const Dither::Line line = weight.dither.line(at.row);
      const auto first = static_cast<uint32_t>(at.col - begin);
      for_each_lane<Lanes>({begin, end}, [&](int i) { lifts[i] = line.lift(first + i); });
      begin = end;
    }
    return lifts;
  }

  /// Gives each lane the value of its piece.
  template <class Lanes, class Value>
  OTTAVA_INLINE void spread(Extent extent, Place start, Floats<Lanes>& lanes,
                            const Value& value_of) const {
    if (kInRegisters<Lanes> || extent.count < Lanes::kCount) lanes = {};
    for_each_piece(extent, start, [&](const Piece& piece) OTTAVA_INLINE_LAMBDA {
      fill<Lanes>(piece, lanes, value_of(piece));
    });
  }

  template <class Lanes>
  OTTAVA_INLINE static void fill(const Piece& piece, Floats<Lanes>& lanes, float value) {
    for_each_lane<Lanes>(piece, [&](int i) { lanes[i] = value; });
  }

  /// Calls `body(piece, both)` with the Exponents that each piece alone would give.
  template <class Lanes, class Body>
  OTTAVA_INLINE void measure(Extent extent, Place start, const Floats<Lanes>& values,
                             const Seeds<Lanes>& noises, const Body& body) const {
    with_codec([&]<class Codec>(Codec) OTTAVA_INLINE_LAMBDA {
      optim::Run<uint32_t, Lanes::kCount> magnitudes;
      OTTAVA_EACH_LANE
      for (int i = 0; i < Lanes::kCount; ++i) {
        magnitudes[i] = Codec::rounded_magnitude(values[i], noises[i]);
      }
      for_each_piece(extent, start, [&](const Piece& piece) OTTAVA_INLINE_LAMBDA {
        uint32_t amax = 0;
        for_each_lane<Lanes>(piece, [&](int i) { amax = larger(amax, magnitudes[i]); });
        body(piece, Exponents::of(Codec::scale(amax), scale(piece)));
      });
    });
  }

  /// Gives a block its new scale, and returns the reciprocal.
  [[nodiscard]] OTTAVA_INLINE float rescale(const Piece& piece, Exponents both) const {
    if (piece.starts_block && both.differ()) {
      weight.operand.scales.store(piece.block_row, piece.block_col, both.new_scale());
    }
    return both.multiplier();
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

}  // namespace ottava
