// How a grouped product splits into plain ones, or reaches a kernel that takes all groups at once.
#include "ottava/grouped.h"

#include <atomic>
#include <numeric>
#include <vector>

#include "ottava/error.h"
#include "ottava/observer.h"
#include "slice.h"

namespace ottava {
namespace {

constexpr int64_t kMostGroupsInALaunch = 1023;
constexpr int64_t kMostProductsForAThread = int64_t{1} << 26;  // about a millisecond's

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

bool is_stacked_by_rows(const GroupedProduct& product) {
  return product.b.rows() == product.groups * product.out.cols &&
         product.b.cols() == product.a.cols();
}

void require_shapes(const GroupedProduct& product) {
  const auto& [a, b, out, groups, ragged, options] = product;
  require(groups > 0, "a grouped product needs at least one group");
  require(!options.bias && !options.accumulate,
          "a grouped product takes no bias and does not accumulate");
  const bool side_by_side = b.rows() == out.cols && b.cols() == groups * a.cols();
  const bool fits =
      ragged == Ragged::kRows
          ? out.rows == a.rows() && (is_stacked_by_rows(product) || side_by_side)
          : a.cols() == b.cols() && out.rows == groups * a.rows() && out.cols == b.rows();
  require(fits, groups, " groups of (", a.rows(), ", ", a.cols(), ") and (", b.rows(), ", ",
          b.cols(), ") do not give a (", out.rows, ", ", out.cols, ") product");
}

void require_ends(const GroupedProduct& product, std::span<const int32_t> ends) {
  require(std::ssize(ends) == product.groups, "there are ", product.groups, " groups, but ",
          ends.size(), " offsets");
  int64_t previous = 0;
  for (const int32_t end : ends) {
    require(end >= previous, "offsets are where the groups end, so they cannot fall from ",
            previous, " to ", end);
    previous = end;
  }
  const int64_t tokens = product.ragged == Ragged::kRows ? product.a.rows() : product.a.cols();
  require(previous <= tokens, "the last offset is ", previous, ", but there are ", tokens, " rows");
}

void multiply_group(const Context& context, const GroupedProduct& product, int64_t group,
                    Range tokens, const Multiply& multiply) {
  const auto& [a, b, out, groups, ragged, options] = product;
  const DType precision = options.precision;
  if (ragged == Ragged::kDepth) {
    return multiply(slice_cols(context, a, tokens, precision).operand,
                    slice_cols(context, b, tokens, precision).operand,
                    out.slice_rows(group * a.rows(), a.rows()), options);
  }
  if (tokens.count == 0) return;
  const Slice weight = is_stacked_by_rows(product)
                           ? slice_rows(context, b, {group * out.cols, out.cols}, precision)
                           : slice_cols(context, b, {group * a.cols(), a.cols()}, precision);
  multiply(slice_rows(context, a, tokens, precision).operand, weight.operand,
           out.slice_rows(tokens.first, tokens.count), options);
}

// On the CPU each small group is one thread's task, since threads that share one mostly wait.
void multiply_groups(const Context& context, const GroupedProduct& product,
                     std::span<const int32_t> ends, const Multiply& multiply, bool across_threads) {
  require_shapes(product);
  require_ends(product, ends);
  GroupedProduct marked = product;
  marked.options.is_group = true;
  const auto tokens_of = [&](int64_t group) {
    const int64_t first = group == 0 ? 0 : ends[group - 1];
    return Range{first, ends[group] - first};
  };
  const int64_t side = product.ragged == Ragged::kRows ? product.a.cols() : product.a.rows();
  const int64_t most_tokens = kMostProductsForAThread / larger<int64_t>(side * product.out.cols, 1);
  std::vector<int64_t> small;
  for (int64_t group = 0; group < product.groups; ++group) {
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
  if (context.observer != nullptr) context.observer->after_groups(context, product, ends);
}

// Ends that do not fit are left for the product to refuse.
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

bool has_row_scales(Format format, Block block) {
  return format == Format::kE4M3 && (block.is_whole() || block == Block{1, Block::kWhole});
}

bool has_row_scales(const std::optional<CastSpec>& spec) {
  return spec && has_row_scales(spec->format, spec->block);
}

LaunchOperand launch_operand(const Context& context, const Operand& operand, int64_t scale_copies) {
  Quantized matrix = operand.fp8;
  require(operand.is_fp8 && has_row_scales(matrix.format, matrix.block) && matrix.codes,
          "a single launch takes E4M3 operands with at most one scale a row, and no empty ones");
  LaunchOperand result;
  const Matrix& codes = matrix.codes;
  if (codes.col_stride != 1 || codes.row_stride < codes.cols || codes.row_stride % kPadding != 0 ||
      reinterpret_cast<uintptr_t>(codes.data) % kPadding != 0) {
    const ScratchOperand copy(context, codes.rows, codes.cols, {matrix.format, matrix.block});
    repack(context, matrix, copy);
    matrix = copy;
    result.repacked = copy.buffer;
  }
  result.codes = codes;
  result.scales = {context, DType::kF32, scale_copies, codes.rows};
  const Matrix& scales = matrix.scales;
  const int64_t step = matrix.block.is_whole() ? 0 : scales.row_stride;
  context.run(
      CopyJob{{scales.data, scales.dtype, scale_copies, codes.rows, 0, step}, result.scales});
  return result;
}

}  // namespace

void for_each_group(const Context& context, const GroupedProduct& product,
                    std::span<const int32_t> ends, const Multiply& multiply) {
  multiply_groups(context, product, ends, multiply, false);
}

void grouped_matmul(const Context& context, const GroupedProduct& product,
                    std::span<const int32_t> ends) {
  multiply_groups(
      context, product, ends, [&](const auto&... arguments) { matmul(context, arguments...); },
      context.device_type() == DeviceType::kCpu && context.observer == nullptr);
  if (product.ragged == Ragged::kRows) zero_rows_after(context, product.out, ends.back());
}

LinearForward grouped_tokens(const Context& context, const Recipe& recipe, LinearForward layer,
                             std::span<const int32_t> ends) {
  const int64_t count = grouped_count(ends, layer.input.rows);
  layer.input.rows = count;
  layer.output = zero_rows_after(context, layer.output, count);
  layer.saved_input = with_tokens(recipe, layer.saved_input, count);
  return layer;
}

LinearBackward grouped_tokens(const Context& context, const Recipe& recipe, LinearBackward layer,
                              std::span<const int32_t> ends) {
  const int64_t count = grouped_count(ends, layer.grad_output.rows);
  layer.grad_output.rows = count;
  layer.grad_input = zero_rows_after(context, layer.grad_input, count);
  if (layer.input_t.is_fp8) {
    layer.input_t = with_tokens(recipe, layer.input_t.fp8, count);
  } else {
    layer.input_t.dense.cols = count;
  }
  return layer;
}

int64_t group_alignment(const Recipe& recipe) {
  constexpr int64_t kNativeBlock = 128;
  return recipe.input && recipe.input->block.cols == kNativeBlock ? kNativeBlock : kPadding;
}

bool suits_single_launch(const Recipe& recipe, int64_t groups, int64_t in_features,
                         int64_t out_features, DType precision, bool training) {
  const bool forward = has_row_scales(recipe.input) && has_row_scales(recipe.weight);
  const bool backward = has_row_scales(recipe.grad_output) && !recipe.high_precision_weight_grad;
  return forward && (backward || !training) && precision == DType::kBF16 &&
         groups <= kMostGroupsInALaunch && smaller(in_features, out_features) > 0 &&
         std::gcd(in_features, out_features) % kPadding == 0;
}

SingleLaunch prepare_single_launch(const Context& context, const GroupedProduct& product) {
  require_shapes(product);
  const int64_t groups = product.groups;
  const int64_t depth = product.a.cols();
  const int64_t cols = product.out.cols;
  require(groups <= kMostGroupsInALaunch && depth % kPadding == 0 && cols % kPadding == 0,
          "a single launch takes at most 1023 groups, and sizes that are multiples of 16");
  if (product.ragged == Ragged::kDepth) {
    return {launch_operand(context, product.a, groups), launch_operand(context, product.b, groups)};
  }
  const bool by_rows = is_stacked_by_rows(product);
  LaunchOperand b = launch_operand(context, product.b, by_rows ? 1 : groups);
  b.group_stride = by_rows ? cols * b.codes.row_stride : depth;
  b.codes.rows = cols;
  b.codes.cols = depth;
  static_cast<Matrix&>(b.scales) = Matrix::dense(b.scales.data, DType::kF32, groups, cols);
  return {launch_operand(context, product.a, 1), b};
}

}  // namespace ottava
