// Codes back to values.
#include "cpu/decode.h"

#include <type_traits>

#include "cpu/magnitude.h"
#include "cpu/widen.h"

namespace ottava::cpu {
namespace {

template <class S>
void load_scales(const Matrix& scales, int64_t row, int64_t col, int64_t count, float* values) {
  for (int64_t j = 0; j < count; ++j) values[j] = to_float(*scales.at<S>(row, col + j));
}

// Whether even the smallest code, times each of these scales, is a normal number.
bool keeps_codes_normal(const float* scales, int64_t count) {
  uint32_t smallest = kInfinityBits;
  for (int64_t j = 0; j < count; ++j) smallest = smaller(smallest, bits_of(scales[j]));
  return smallest >= power_of_two_bits(-100);
}

template <class T>
void decode_tile(const DecodeJob& job, const Tile tile) {
  const Quantized input = job.input;
  const Block block = input.block;
  const DType dtype = job.out.dtype;
  const int64_t first_block = Block::index(block.cols, tile.col);
  const int64_t blocks = Block::index(block.cols, tile.col + tile.cols - 1) - first_block + 1;
  for_each_run(block.rows, tile.row, tile.rows, [&](int64_t i, int64_t first, int64_t rows) {
    alignas(64) ColumnValues scales;
    if (input.scales.dtype == DType::kE8M0) {
      load_scales<E8M0>(input.scales, i, first_block, blocks, scales.data());
    } else {
      load_scales<float>(input.scales, i, first_block, blocks, scales.data());
    }
    if (job.exponent_only) {
      for (int64_t j = 0; j < blocks; ++j) scales[j] = exponent_part(scales[j]);
    }
    const bool within_range = with_format(input.format, [&]<class F>(F) {
      return stays_in_range<F>(float_of(largest_magnitude(scales.data(), blocks)), dtype);
    });
    const bool needs_no_rounding = within_range &&
                                   (job.exponent_only || input.power_of_two_scales) &&
                                   keeps_codes_normal(scales.data(), blocks);
    alignas(64) ColumnValues spread;
    const float* __restrict by_column =
        spread_over_columns(scales.data(), block.cols, tile, spread);
    for (int64_t row = tile.row + first; row < tile.row + first + rows; ++row) {
      alignas(64) std::array<BF16, kMaxTileCols> values;
      widen_codes(input.format, input.codes.at<uint8_t>(row, tile.col), tile.cols, values.data());
      T* __restrict out = job.out.at<T>(row - tile.row, 0);
      if constexpr (std::is_same_v<T, BF16>) {
        if (needs_no_rounding) {
          for (int64_t col = 0; col < tile.cols; ++col) {
            out[col].bits = bits_of(to_float(values[col]) * by_column[col]) >> 16;
          }
          continue;
        }
      }
      if (within_range) {
        for (int64_t col = 0; col < tile.cols; ++col) {
          out[col] = from_float<T>(to_float(values[col]) * by_column[col]);
        }
        continue;
      }
      for (int64_t col = 0; col < tile.cols; ++col) {
        out[col] = from_float<T>(rescale(to_float(values[col]), by_column[col], dtype));
      }
    }
  });
}

void decode(const Context& context, const DecodeJob& job) {
  const int64_t size = size_of(job.out.dtype);
  for_each_tile(context, job.out.rows, job.out.cols, {32, kMaxTileCols}, [&](Tile tile) {
    DecodeJob part = job;
    part.out.data = static_cast<std::byte*>(job.out.slice_rows(tile.row, 1).data) + tile.col * size;
    decode_part(part, tile);
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &decode);

}  // namespace

__attribute__((noinline)) void decode_part(const DecodeJob& job, Tile tile) {
  with_float_type(job.out.dtype,
                  [&]<class T>(T) { vectorised([&] { decode_tile<T>(job, tile); }); });
}

}  // namespace ottava::cpu
