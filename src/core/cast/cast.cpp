// Which passes a cast needs.
#include "ottava/cast.h"

#include <utility>

#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/observer.h"

namespace ottava {
namespace {

Matrix stored_codes(const Quantized& matrix) {
  Matrix codes = matrix.codes;
  codes.rows = matrix.stored_rows();
  codes.cols = matrix.stored_cols();
  return codes;
}

// cuBLASLt reads the scales that pad a row of 128x128 blocks.
void clear_scale_padding(const Context& context, const Quantized& out) {
  Matrix gap = out.scales;
  if (!out || !out.padded || gap.col_stride != 1 || out.block != Block{128, 128}) return;
  gap.data = gap.at<float>(0, gap.cols);
  gap.cols = gap.row_stride - gap.cols;
  if (gap) context.run(CopyJob{.to = gap});
}

void require_result(const Quantized& out, int64_t rows, int64_t cols, const CastSpec& spec) {
  if (!out) return;
  require(out.codes.rows == rows && out.codes.cols == cols && out.codes.has_contiguous_rows() &&
              out.format == spec.format && out.block == spec.block,
          "a cast's result must match its input and spec, and have contiguous rows");
}

void require_basis(const Matrix& basis, const Quantized& out) {
  if (!basis || !out) return;
  const int64_t rows = Block::count(out.block.rows, out.codes.rows);
  const int64_t cols = Block::count(out.block.cols, out.codes.cols);
  require(basis.dtype == DType::kF32 && basis.rows == rows && basis.cols == cols,
          "a cast needs one float32 for each of its ", rows, " x ", cols, " blocks, not ",
          basis.rows, " x ", basis.cols);
}

// A matrix without elements may still have scales, those of its whole axes.
void cast_nothing(const Context& context, const Quantized& out, const Quantized& out_t,
                  const CastOptions& options) {
  const Matrix amax =
      Matrix::dense(options.accumulate_amax ? nullptr : options.amax, DType::kF32, 1, 1);
  for (const Matrix& result : {out.scales, out_t.scales, options.column_sums, amax}) {
    if (result) context.run(CopyJob{.to = result});
  }
}

ScratchMatrix block_amaxes(const Context& context, const Quantized& out) {
  return {context, DType::kF32, Block::count(out.block.rows, out.codes.rows),
          Block::count(out.block.cols, out.codes.cols)};
}

// Casts under the history's scale, and again if the amax that this finds does not fit it. The
// device decides, so that the host never waits.
void run_delayed(const Context& context, CastJob job, const CastOptions& options) {
  const ScratchMatrix scratch(context, DType::kF32, 1, 2);
  auto* measured = scratch.at<float>(0, 0);
  auto* fits = scratch.at<int32_t>(0, 1);
  const auto run = [&](const float* basis) {
    job.row_major.basis = job.column_major.basis =
        Matrix::dense(const_cast<float*>(basis), DType::kF32, 1, 1);
    context.run(job);
  };
  context.run(CopyJob{.to = scratch});
  job.amax = measured;
  run(options.history + History::kBasis);
  context.run(VerifyScalesJob{
      {{options.history, measured, options.amax, options.accumulate_amax}}, fits, options.skip});
  job.amax = nullptr;
  job.column_sums = {};
  job.skip = fits;
  run(measured);
}

void run_cast(const Context& context, const Matrix& input, const CastSpec& spec,
              const Quantized& out, const Quantized& out_t, const CastOptions& options) {
  require_result(out, input.rows, input.cols, spec);
  require_result(out_t, input.cols, input.rows, spec);
  if (!input) return cast_nothing(context, out, out_t, options);
  if (!input.has_contiguous_rows() && input.row_stride == 1 && !options.column_sums) {
    CastOptions swapped = options;
    std::swap(swapped.basis, swapped.basis_t);
    return run_cast(context, input.t(), spec.of_transpose(), out_t, out, swapped);
  }
  const ScratchMatrix source = with_contiguous_rows(context, input);
  const bool symmetric = spec.block == spec.block.t();
  CastJob job{.input = source,
              .scaling = spec.scaling,
              .dither = spec.dither,
              .row_major = {out, options.basis},
              .column_major = {out_t.t(), options.basis_t.t()},
              .same_codes = out && out_t && symmetric,
              .amax = options.amax,
              .column_sums = options.column_sums,
              .skip = options.skip};
  Matrix& basis = job.row_major.basis;
  Matrix& basis_t = job.column_major.basis;
  if (symmetric) basis = basis_t = basis ? basis : basis_t;
  require_basis(basis, job.row_major.out);
  require_basis(basis_t, job.column_major.out);
  const bool has_basis = (!out || basis) && (!out_t || basis_t);
  require(has_basis || spec.scaling.rule != ScaleRule::kGiven, "this cast needs its scales given");
  if (!has_basis && spec.scaling.rule == ScaleRule::kDelayed && options.history != nullptr) {
    require(spec.block.is_whole(), "delayed scaling takes one scale for the whole tensor");
    return run_delayed(context, job, options);
  }

  Matrix stale_amax =
      Matrix::dense(options.accumulate_amax ? nullptr : job.amax, DType::kF32, 1, 1);
  ScratchMatrix measured;
  ScratchMatrix measured_t;
  if (!has_basis) basis = basis_t = {};
  if (!has_basis && spec.scaling.needs_amax() && !fits_in_tile(spec.block)) {
    AmaxJob measure{.input = source, .skip = options.skip};
    if (spec.block.is_whole() && stale_amax && options.skip == nullptr) {
      basis = basis_t = std::exchange(stale_amax, {});
      job.amax = nullptr;
    } else if (symmetric) {
      basis = basis_t = measured = block_amaxes(context, out ? out : out_t.t());
    } else {
      if (out) basis = measured = block_amaxes(context, out);
      if (out_t) basis_t = measured_t = block_amaxes(context, out_t.t());
    }
    measure.first = {basis, spec.block};
    if (!symmetric) measure.second = {basis_t, spec.block.t()};
    context.run(measure);
  }

  if (stale_amax) context.run(CopyJob{.to = stale_amax});
  clear_scale_padding(context, out);
  clear_scale_padding(context, out_t);
  if (out || out_t || job.amax != nullptr || job.column_sums) context.run(job);
}

}  // namespace

ScratchMatrix with_contiguous_rows(const Context& context, const Matrix& matrix) {
  ScratchMatrix result;
  if (!matrix || matrix.has_contiguous_rows()) {
    static_cast<Matrix&>(result) = matrix;
    result.col_stride = 1;
    return result;
  }
  result = {context, matrix.dtype, matrix.rows, matrix.cols};
  context.run(CopyJob{.from = matrix, .to = result});
  return result;
}

void cast(const Context& context, const Matrix& input, const CastSpec& spec, const Quantized& out,
          const Quantized& out_t, const CastOptions& options) {
  const CastSpec fitted = spec.for_input(input.dtype);
  const auto work = [&] { run_cast(context, input, fitted, out, out_t, options); };
  if (context.observer == nullptr) return work();
  context.observer->cast(context, {input, fitted, out, out_t, options}, work);
}

void amax(const Context& context, const Matrix& input, Block block, const Matrix& out) {
  require(out.dtype == DType::kF32 && out.rows == Block::count(block.rows, input.rows) &&
              out.cols == Block::count(block.cols, input.cols),
          "amax needs one float32 for each block");
  if (!out) return;
  if (!input) return context.run(CopyJob{.to = out});
  if (!input.has_contiguous_rows() && input.row_stride == 1) {
    return amax(context, input.t(), block.t(), out.t());
  }
  const ScratchMatrix source = with_contiguous_rows(context, input);
  context.run(AmaxJob{.input = source, .first = {out, block}});
}

void dequantize(const Context& context, const Quantized& input, const Matrix& out) {
  require(out.rows == input.codes.rows && out.cols == input.codes.cols,
          "dequantize needs a result of its input's shape");
  if (!out) return;
  if (!out.has_contiguous_rows()) {
    require(out.row_stride == 1, "dequantize needs a row-major or column-major result");
    return dequantize(context, input.t(), out.t());
  }
  const ScratchMatrix codes = with_contiguous_rows(context, input.codes);
  DecodeJob job{.input = input, .out = out};
  job.input.codes = codes;
  context.run(job);
}

void copy_quantized(const Context& context, const Quantized& from, const Quantized& to) {
  require(from.codes.rows == to.codes.rows && from.codes.cols == to.codes.cols &&
              from.format == to.format && from.block == to.block,
          "copy_quantized changes neither shape, format nor blocks");
  if (!to.codes) return;
  if (to.codes.data != from.codes.data) context.run(CopyJob{from.codes, stored_codes(to)});
  Matrix scales = from.scales;
  scales.rows = smaller(scales.rows, to.scales.rows);
  scales.cols = smaller(scales.cols, to.scales.cols);
  context.run(CopyJob{scales, to.scales});
  clear_scale_padding(context, to);
}

}  // namespace ottava
