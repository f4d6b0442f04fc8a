// Codes back to values.
#include "cpu/magnitude.h"
#include "cpu/tile.h"
#include "ottava/jobs.h"

namespace ottava::cpu {
namespace {

template <class S>
void load_scales(const Matrix& scales, int64_t row, int64_t col, int64_t count, float* values) {
  for (int64_t j = 0; j < count; ++j) values[j] = to_float(*scales.at<S>(row, col + j));
}

template <class F, class T>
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
    const bool within_range =
        stays_in_range<F>(float_of(largest_magnitude(scales.data(), blocks)), dtype);
    alignas(64) ColumnValues spread;
    const float* __restrict by_column =
        spread_over_columns(scales.data(), block.cols, tile, spread);
    for (int64_t row = tile.row + first; row < tile.row + first + rows; ++row) {
      const uint8_t* __restrict codes = input.codes.at<uint8_t>(row, tile.col);
      T* __restrict out = job.out.at<T>(row, tile.col);
      if (within_range) {
        for (int64_t col = 0; col < tile.cols; ++col) {
          out[col] = from_float<T>(F::decode(codes[col]) * by_column[col]);
        }
        continue;
      }
      for (int64_t col = 0; col < tile.cols; ++col) {
        out[col] = from_float<T>(rescale(F::decode(codes[col]), by_column[col], dtype));
      }
    }
  });
}

void decode(const Context& context, const DecodeJob& job) {
  with_format(job.input.format, [&]<class F>(F) {
    with_float_type(job.out.dtype, [&]<class T>(T) {
      for_each_tile(context, job.out.rows, job.out.cols, {32, kMaxTileCols},
                    [&](Tile tile) { decode_tile<F, T>(job, tile); });
    });
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &decode);

}  // namespace
}  // namespace ottava::cpu
