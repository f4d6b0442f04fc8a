// How a grouped GEMM splits into a plain one for each group.
#include "ottava/grouped.h"

#include <atomic>
#include <vector>

#include "core/cast/slice.h"
#include "core/moe/shapes.h"
#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/observer.h"

namespace ottava {
namespace {

constexpr int64_t kMostMultipliesForAThread = int64_t{1} << 26;  // about a millisecond's

struct Range {
  int64_t first;
  int64_t count;
};

// A part of an operand, with the memory of its values if it had to be decoded.
struct Slice {
  Operand operand;
  Buffer decoded;
};

Quantized unpadded_slice(Quantized matrix, Range rows) {
  matrix = slice_blocks(matrix, rows.first, rows.count);
  matrix.scales.cols = Block::count(matrix.block.cols, matrix.codes.cols);
  matrix.padded = false;
  return matrix;
}

Slice slice_rows(const Context& context, const Operand& operand, Range rows, DType precision) {
  if (!operand.is_fp8) return {operand.dense.slice_rows(rows.first, rows.count)};
  const Quantized& matrix = operand.fp8;
  const int64_t lead = matrix.block.rows == Block::kWhole ? 0 : rows.first % matrix.block.rows;
  if (lead == 0 || rows.count == 0) return {unpadded_slice(matrix, rows)};

  const Quantized blocks = unpadded_slice(matrix, {rows.first - lead, rows.count + lead});
  const bool exact_in_bf16 = matrix.power_of_two_scales && precision == DType::kBF16;
  const Matrix& codes = blocks.codes;
  const ScratchMatrix storage(context, exact_in_bf16 ? DType::kBF16 : DType::kF32, codes.rows,
                              codes.cols);
  Matrix values = storage;
  if (!codes.has_contiguous_rows()) {
    values = Matrix::dense(storage.data, storage.dtype, codes.cols, codes.rows).t();
  }
  dequantize(context, blocks, values);
  return {values.slice_rows(lead, rows.count), storage.buffer};
}

Slice slice_cols(const Context& context, const Operand& operand, Range cols, DType precision) {
  const Slice slice = slice_rows(context, operand.t(), cols, precision);
  return {slice.operand.t(), slice.decoded};
}

void require_ends(const GroupedGemm& gemm, std::span<const int32_t> ends) {
  require(std::ssize(ends) == gemm.groups, "there are ", gemm.groups, " groups, but ", ends.size(),
          " offsets");
  int64_t previous = 0;
  for (const int32_t end : ends) {
    require(end >= previous, "offsets are where the groups end, so they cannot fall from ",
            previous, " to ", end);
    previous = end;
  }
  const int64_t tokens = gemm.ragged == Ragged::kRows ? gemm.a.rows() : gemm.a.cols();
  require(previous <= tokens, "the last offset is ", previous, ", but there are ", tokens, " rows");
}

void multiply_group(const Context& context, const GroupedGemm& gemm, int64_t group, Range tokens,
                    const GemmFunction& multiply) {
  const auto& [a, b, out, groups, ragged, options] = gemm;
  const DType precision = options.precision;
  if (ragged == Ragged::kDepth) {
    return multiply(slice_cols(context, a, tokens, precision).operand,
                    slice_cols(context, b, tokens, precision).operand,
                    out.slice_rows(group * a.rows(), a.rows()), options);
  }
  if (tokens.count == 0) return;
  const Slice weight = is_stacked_by_rows(gemm)
                           ? slice_rows(context, b, {group * out.cols, out.cols}, precision)
                           : slice_cols(context, b, {group * a.cols(), a.cols()}, precision);
  multiply(slice_rows(context, a, tokens, precision).operand, weight.operand,
           out.slice_rows(tokens.first, tokens.count), options);
}

// On the CPU each small group is one thread's task, since threads that share one mostly wait.
void multiply_groups(const Context& context, const GroupedGemm& gemm, std::span<const int32_t> ends,
                     const GemmFunction& multiply, bool across_threads) {
  require_shapes(gemm);
  require_ends(gemm, ends);
  GroupedGemm marked = gemm;
  marked.options.is_group = true;
  const auto tokens_of = [&](int64_t group) {
    const int64_t first = group == 0 ? 0 : ends[group - 1];
    return Range{first, ends[group] - first};
  };
  const int64_t side = gemm.ragged == Ragged::kRows ? gemm.a.cols() : gemm.a.rows();
  const int64_t most_tokens = kMostMultipliesForAThread / larger<int64_t>(side * gemm.out.cols, 1);
  std::vector<int64_t> small;
  for (int64_t group = 0; group < gemm.groups; ++group) {
    const Range tokens = tokens_of(group);
    if (across_threads && tokens.count > 0 && tokens.count <= most_tokens) {
      small.push_back(group);
    } else {
      multiply_group(context, marked, group, tokens, multiply);
    }
  }
  std::atomic<size_t> taken = 0;  // groups are uneven, so a thread takes the next when it is free
  context.parallel_for(std::ssize(small), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (size_t next = taken++; next < small.size(); next = taken++) {
      multiply_group(context, marked, small[next], tokens_of(small[next]), multiply);
    }
  });
  if (context.observer != nullptr) context.observer->after_groups(context, gemm, ends);
}

// Ends that do not fit are left for the GEMM to refuse.
int64_t grouped_count(std::span<const int32_t> ends, int64_t tokens) {
  return ends.empty() || ends.back() < 0 ? tokens : smaller<int64_t>(ends.back(), tokens);
}

Matrix zero_rows_after(const Context& context, const Matrix& result, int64_t count) {
  if (!result) return result.slice_rows(0, smaller(count, result.rows));
  const Matrix rest = result.slice_rows(count, result.rows - count);
  if (rest) context.run(CopyJob{.to = rest});
  return result.slice_rows(0, count);
}

Quantized with_tokens(const Recipe& recipe, const Quantized& input_t, int64_t count) {
  if (!input_t || !recipe.input) return input_t;
  return operand_view(input_t.codes.data, input_t.codes.rows, count, *recipe.input);
}

}  // namespace

void for_each_group(const Context& context, const GroupedGemm& gemm, std::span<const int32_t> ends,
                    const GemmFunction& multiply) {
  multiply_groups(context, gemm, ends, multiply, false);
}

void grouped_matmul(const Context& context, const GroupedGemm& gemm,
                    std::span<const int32_t> ends) {
  multiply_groups(
      context, gemm, ends, [&](const auto&... arguments) { matmul(context, arguments...); },
      context.device_type() == DeviceType::kCpu && context.observer == nullptr);
  if (gemm.ragged == Ragged::kRows) zero_rows_after(context, gemm.out, ends.back());
}

LinearForward grouped_tokens(const Context& context, const Recipe& recipe, LinearForward layer,
                             std::span<const int32_t> ends) {
  const int64_t count = grouped_count(ends, layer.input.values.rows);
  layer.input.values.rows = count;
  layer.output = zero_rows_after(context, layer.output, count);
  layer.saved_input = with_tokens(recipe, layer.saved_input, count);
  return layer;
}

LinearBackward grouped_tokens(const Context& context, const Recipe& recipe, LinearBackward layer,
                              std::span<const int32_t> ends) {
  const int64_t count = grouped_count(ends, layer.grad_output.values.rows);
  layer.grad_output.values.rows = count;
  layer.dgrad.out = zero_rows_after(context, layer.dgrad.out, count);
  if (layer.wgrad.operand.is_fp8) {
    layer.wgrad.operand = with_tokens(recipe, layer.wgrad.operand.fp8, count);
  } else {
    layer.wgrad.operand.dense.cols = count;
  }
  return layer;
}

}  // namespace ottava
