// A shard is cut where it enters its first whole block, so that each piece is an ordinary cast.
#include "ottava/shard.h"

#include <array>

#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"

namespace ottava {
namespace {

// Elements along one axis of a shard, and the blocks of the whole matrix that hold them.
struct Run {
  int64_t first;
  int64_t count;
  int64_t first_block;
  int64_t blocks;
};

std::array<Run, 2> runs(int64_t extent, int64_t offset, int64_t size) {
  const int64_t head =
      extent == Block::kWhole ? 0 : smaller(round_up(offset, extent) - offset, size);
  const int64_t rest = size - head;
  return {Run{0, head, Block::index(extent, offset), 1},
          Run{head, rest, Block::index(extent, offset + head), Block::count(extent, rest)}};
}

Matrix window(const Matrix& matrix, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  return matrix.slice_rows(row, rows).t().slice_rows(col, cols).t();
}

struct Piece {
  Run down;
  Run across;

  [[nodiscard]] Matrix elements_of(const Matrix& shard) const {
    return window(shard, down.first, down.count, across.first, across.count);
  }
  [[nodiscard]] Matrix blocks_of(const Matrix& scales) const {
    return window(scales, down.first_block, down.blocks, across.first_block, across.blocks);
  }
  [[nodiscard]] ScratchMatrix per_block(const Context& context, DType dtype) const {
    return {context, dtype, down.blocks, across.blocks};
  }
};

template <class Body>
void for_each_piece(const Shard& shard, const CastSpec& spec, const Matrix& scales,
                    const Body& body) {
  constexpr int64_t kLimit = int64_t{1} << 56;
  const Matrix& values = shard.values;
  require(scales.dtype == DType::kF32 ||
              (scales.dtype == DType::kE8M0 && spec.scaling.gives_powers_of_two()),
          "a shard's scales must be float32, or float8_e8m0fnu for powers of two");
  if (!values) return;
  require(values.has_contiguous_rows(), "a shard must have contiguous rows");
  require(smaller(shard.first_row, shard.first_col) >= 0 &&
              larger(shard.first_row, shard.first_col) < kLimit &&
              Block::count(spec.block.rows, shard.first_row + values.rows) <= scales.rows &&
              Block::count(spec.block.cols, shard.first_col + values.cols) <= scales.cols,
          "the shard lies outside the matrix that these scales cover");
  for (const Run& down : runs(spec.block.rows, shard.first_row, values.rows)) {
    for (const Run& across : runs(spec.block.cols, shard.first_col, values.cols)) {
      if (down.count > 0 && across.count > 0) body(Piece{down, across});
    }
  }
}

}  // namespace

void measure_bases(const Context& context, const Matrix& input, const CastSpec& spec,
                   const float* history, const Matrix& basis, const Matrix& basis_t) {
  if (!input) {
    for (const Matrix& result : {basis, basis_t}) {
      if (result) context.run(CopyJob{.to = result});
    }
    return;
  }
  const ScratchMatrix source = with_contiguous_rows(context, input);
  context.run(AmaxJob{
      .input = source, .first = {basis, spec.block}, .second = {basis_t.t(), spec.block.t()}});
  // The largest of the ranks' choices is what one process would choose for all their tokens.
  if (spec.scaling.rule == ScaleRule::kDelayed && history != nullptr) {
    context.run(VerifyScalesJob{{{history, basis.at<float>(0, 0)}}});
  }
}

void propose_scales(const Context& context, const Shard& shard, const CastSpec& spec,
                    const Matrix& scales) {
  for_each_piece(shard, spec, scales, [&](const Piece& piece) {
    const ScratchMatrix amaxes = piece.per_block(context, DType::kF32);
    context.run(AmaxJob{.input = piece.elements_of(shard.values),
                        .first = {amaxes, spec.block},
                        .skip = shard.skip});
    // Casting each amax as a block of its own applies the scale rule, on the device.
    const ScratchMatrix codes = piece.per_block(context, DType::kByte);
    const Quantized each{codes, piece.blocks_of(scales), spec.format, {1, 1}};
    context.run(CastJob{
        .input = amaxes, .scaling = spec.scaling, .row_major = {each, amaxes}, .skip = shard.skip});
  });
}

void cast_shard(const Context& context, const Shard& shard, const CastSpec& spec,
                const Matrix& scales, const Matrix& codes) {
  require(codes.dtype == DType::kByte && codes.rows == shard.values.rows &&
              codes.cols == shard.values.cols,
          "a shard's codes must be uint8, of the shard's shape");
  for_each_piece(shard, spec, scales, [&](const Piece& piece) {
    const ScratchMatrix given = piece.per_block(context, DType::kF32);
    const ScratchMatrix echoed = piece.per_block(context, DType::kF32);
    context.run(CopyJob{piece.blocks_of(scales), given});
    const Dither dither =
        spec.dither.from(shard.first_row + piece.down.first, shard.first_col + piece.across.first);
    cast(context, piece.elements_of(shard.values),
         {spec.format, spec.block, {ScaleRule::kGiven}, dither},
         {piece.elements_of(codes), echoed, spec.format, spec.block}, {},
         {.basis = given, .skip = shard.skip, .role = kWeight});
  });
}

}  // namespace ottava
