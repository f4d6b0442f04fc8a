// Codes back to values.
#include "cpu/cast/decode.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/cast/widen.h"
#include "cpu/common/magnitude.h"
#include "kernels/cast/rescale.h"

namespace ottava::cpu {
namespace {

constexpr int64_t kRun = 32;           // of columns that share a scale in all usual blocks
constexpr int64_t kCodesAhead = 4096;  // enough to cover the wait for memory
constexpr uint32_t kLowestScale = power_of_two_bits(-100);
constexpr uint32_t kHighestScale = power_of_two_bits(100);

template <class S>
void load_scales(const Matrix& scales, int64_t row, int64_t col, int64_t count, float* values) {
  for (int64_t j = 0; j < count; ++j) values[j] = to_float(*scales.at<S>(row, col + j));
}

void widen_row(const Quantized& input, const Tile& tile, int64_t row, BF16* values) {
  const int64_t later = row + ceil_div(kCodesAhead, tile.cols);
  if (later < input.codes.rows) prefetch(input.codes.at<uint8_t>(later, tile.col), tile.cols);
  widen_codes(input.format, input.codes.at<uint8_t>(row, tile.col), tile.cols, values);
}

// What each scale adds to the bits of a bf16, as [run][row].
using Shifts = std::array<std::array<uint16_t, kMaxDecodedRows>, kMaxTileCols / kRun>;

// Fails unless each scale is a power of two that leaves every code normal and finite.
template <class S>
bool find_shifts(const DecodeJob& job, const Tile& tile, Shifts& shifts) {
  const Matrix scales = job.input.scales;
  const Block block = job.input.block;
  const int64_t first_row = Block::index(block.rows, tile.row);
  const int64_t step = block.rows == 1 ? scales.row_stride : 0;
  const uint32_t mantissa = job.exponent_only ? 0 : kMantissaMask;
  uint32_t misfits = 0;
  for_each_run(block.cols, tile.col, tile.cols, [&](int64_t j, int64_t first, int64_t cols) {
    const S* column = scales.at<S>(first_row, j);
    std::array<uint32_t, kMaxDecodedRows> found;
    found.fill(power_of_two_bits(0));
    for (int64_t row = 0; row < tile.rows; ++row)
      found[row] = bits_of(to_float(column[row * step]));
    Shifts::value_type by_row;
    for (int64_t row = 0; row < kMaxDecodedRows; ++row) {
      const uint32_t bits = found[row];
      misfits |= (bits & mantissa) | (bits - kLowestScale > kHighestScale - kLowestScale ? 1 : 0);
      by_row[row] = ((bits & ~kMantissaMask) - power_of_two_bits(0)) >> 16;
    }
    std::fill_n(&shifts[first / kRun], ceil_div(cols, kRun), by_row);
  });
  return misfits == 0;
}

OTTAVA_INLINE void shift_run(BF16* values, int64_t count, uint16_t shift) {
  constexpr uint16_t kLargest = (kInfinityBits >> 16) - 1;
  for (int64_t i = 0; i < count; ++i) {
    const bool finite_and_not_zero = static_cast<uint16_t>(raw_magnitude(values[i]) - 1) < kLargest;
    values[i].bits += finite_and_not_zero ? shift : 0;
  }
}

// A GEMM's usual operand reaches bf16 by an addition to each exponent, 16 bits at a time.
bool try_shifting(const DecodeJob& job, const Tile tile) {
  const Quantized input = job.input;
  const Block block = input.block;
  const bool in_runs = block.cols == Block::kWhole || block.cols % kRun == 0;
  const bool one_band =
      Block::index(block.rows, tile.row) == Block::index(block.rows, tile.row + tile.rows - 1);
  if (!in_runs || (block.rows != 1 && !one_band)) return false;
  Shifts shifts;
  const bool in_bytes = input.scales.dtype == DType::kE8M0;
  if (!(in_bytes ? find_shifts<E8M0>(job, tile, shifts) : find_shifts<float>(job, tile, shifts))) {
    return false;
  }

  const Matrix out = job.out;
  const int64_t runs = tile.cols / kRun;
  widen_row(input, tile, tile.row, out.at<BF16>(0, 0));
  for (int64_t row = 0; row < tile.rows; ++row) {
    // A row ahead, since a load must wait long for a masked store that came just before it.
    if (row + 1 < tile.rows) widen_row(input, tile, tile.row + row + 1, out.at<BF16>(row + 1, 0));
    BF16* values = out.at<BF16>(row, 0);
    for (int64_t run = 0; run < runs; ++run) shift_run(values + run * kRun, kRun, shifts[run][row]);
    if (tile.cols % kRun != 0) shift_run(values + runs * kRun, tile.cols % kRun, shifts[runs][row]);
  }
  return true;
}

template <class T>
void decode_tile(const DecodeJob& job, const Tile tile) {
  if (std::is_same_v<T, BF16> && try_shifting(job, tile)) return;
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
    alignas(64) ColumnValues spread;
    const float* __restrict by_column =
        spread_over_columns(scales.data(), block.cols, tile, spread);
    for (int64_t row = tile.row + first; row < tile.row + first + rows; ++row) {
      alignas(64) std::array<BF16, kMaxTileCols> values;
      widen_row(input, tile, row, values.data());
      T* __restrict out = job.out.at<T>(row - tile.row, 0);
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
  for_each_tile(
      context, job.out.rows, job.out.cols, {kMaxDecodedRows, kMaxTileCols}, [&](Tile tile) {
        DecodeJob part = job;
        part.out.data =
            static_cast<std::byte*>(job.out.slice_rows(tile.row, 1).data) + tile.col * size;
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
