// The scales under which ranks sum in fp16.
#include "ottava/scaled_fp16.h"

#include <bit>

#include "ottava/backend/comm.h"
#include "ottava/backend/error.h"
#include "ottava/shard.h"

namespace ottava {
namespace {

// E5M2 has fp16's exponents, so its scales fit fp16 too.
constexpr CastSpec kScaleRule{
    Format::kE5M2, {1, kScaledFp16Block}, {ScaleRule::kPow2, E5M2::kLargest}};

void require_exponents(const Matrix& exponents, const Matrix& values) {
  const int64_t blocks = ceil_div(values.cols, kScaledFp16Block);
  require(
      exponents.dtype == DType::kE8M0 && exponents.rows == values.rows && exponents.cols == blocks,
      "the exponents must be E8M0, of shape (", values.rows, ", ", blocks, ")");
}

float room_for(int64_t terms) {
  require(terms > 0, "a sum needs at least one term, not ", terms);
  return static_cast<float>(std::bit_ceil(static_cast<uint64_t>(terms)));
}

void run(const Context& context, const ScaledFp16Job& job) {
  require((job.decode ? job.from : job.to).dtype == DType::kF16 && job.from.rows == job.to.rows &&
              job.from.cols == job.to.cols,
          "the halves must be float16, of the values' shape");
  require_exponents(job.exponents, job.from);
  if (!job.from) return;
  require(job.from.has_contiguous_rows() && job.to.has_contiguous_rows(),
          "the values and the halves must have contiguous rows");
  context.run(job);
}

}  // namespace

void propose_exponents(const Context& context, const Matrix& values, const Matrix& exponents) {
  require_exponents(exponents, values);
  propose_scales(context, {values}, kScaleRule, exponents);
}

void encode_scaled_fp16(const Context& context, const Matrix& values, const Matrix& exponents,
                        int64_t terms, const Matrix& scaled) {
  run(context, {.from = values, .to = scaled, .exponents = exponents, .room = room_for(terms)});
}

void decode_scaled_fp16(const Context& context, const Matrix& scaled, const Matrix& exponents,
                        int64_t terms, float factor, const Matrix& values) {
  run(context, {.from = scaled,
                .to = values,
                .exponents = exponents,
                .room = room_for(terms),
                .decode = true,
                .factor = factor});
}

}  // namespace ottava
