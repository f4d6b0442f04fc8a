// The two passes of each write to a packed weight.
#include "ottava/packing.h"

#include <vector>

#include "core/cast/slice.h"
#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/backend/weights.h"
#include "ottava/cast.h"

namespace ottava {
namespace {

int64_t block_count(const Packed& weight) {
  return weight.operand.scales.rows * weight.operand.scales.cols;
}

// Allocates the zeroed words of PackedParameter::exponents.
ScratchMatrix zero_words(const Context& context, int64_t count) {
  ScratchMatrix words(context, DType::kF32, 1, count);
  if (words) context.run(CopyJob{.to = words});
  return words;
}

void require_writable(const Packed& weight) {
  require(weight.remainder != nullptr || weight.count() == 0,
          "a packed weight needs its remainder to be written");
}

void recast(const Context& context, const Packed& input, const CastSpec& spec,
            const Quantized& out) {
  const Matrix& codes = input.operand.codes;
  const DType exact = input.remainder == nullptr ? DType::kBF16 : DType::kF32;
  const ScratchMatrix values(context, exact, codes.rows, codes.cols);
  unpack(context, input, {values.data, values.dtype}, {.count = input.count()});
  cast(context, values, {spec.format, spec.block, spec.scaling, input.dither}, {}, out,
       {.role = kWeight});
}

// A thread's band of values stays in its cache, where a whole copy would need fresh pages.
void recast_in_bands(const Context& context, const Packed& input, const CastSpec& spec,
                     const Quantized& out) {
  constexpr int64_t kBand = 128;
  const Matrix& codes = input.operand.codes;
  context.parallel_for(ceil_div(codes.rows, kBand), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBand; first < end * kBand; first += kBand) {
      const int64_t rows = smaller(kBand, codes.rows - first);
      Packed band{slice_blocks(input.operand, first, rows), nullptr, input.dither.from(first, 0)};
      if (input.remainder != nullptr) band.remainder = input.remainder + first * codes.cols;
      recast(context, band, spec, slice_blocks(out.t(), first, rows).t());
    }
  });
}

}  // namespace

void pack(const Context& context, optim::Dense values, const Packed& out, const uint32_t* key) {
  require_writable(out);
  if (out.count() == 0) return;
  const ScratchMatrix words = zero_words(context, block_count(out));
  for (const PackedPass pass : {PackedPass::kMeasure, PackedPass::kStore}) {
    context.run(PackJob{values, {out, words.at<uint32_t>(0, 0), pass}, key});
  }
}

void unpack(const Context& context, const Packed& input, optim::Dense values, Reading reading) {
  require(
      reading.first >= 0 && reading.count >= 0 && reading.count <= input.count() - reading.first,
      "the elements to unpack lie outside the weight");
  if (reading.count > 0) context.run(UnpackJob{{input}, values, reading});
}

void transpose(const Context& context, const Packed& input, const CastSpec& spec,
               const Quantized& out) {
  const Matrix& codes = input.operand.codes;
  if (codes && spec.block == spec.block.t()) return copy_quantized(context, input.operand.t(), out);
  const bool in_bands = codes && fits_in_tile(spec.block) &&
                        context.device_type() == DeviceType::kCpu && context.observer == nullptr;
  (in_bands ? recast_in_bands : recast)(context, input, spec, out);
}

void update(const Context& context, std::span<const optim::Update<Packed>> updates,
            const optim::Settings& settings) {
  if (updates.empty()) return;
  int64_t blocks = 0;
  for (const auto& [weight, state] : updates) {
    require_writable(weight);
    require(state.gradient.count == weight.count(), "a gradient does not fit its packed weight");
    optim::check_state(state);
    blocks += block_count(weight);
  }
  const ScratchMatrix words = zero_words(context, blocks);
  for (const PackedPass pass : {PackedPass::kMeasure, PackedPass::kStore}) {
    std::vector<optim::Update<PackedParameter>> passes;
    auto* next = static_cast<uint32_t*>(words.data);
    for (const auto& [weight, state] : updates) {
      passes.push_back({{weight, next, pass}, state});
      next += block_count(weight);
    }
    context.run(optim::UpdateJob<PackedParameter>{passes, settings, pass == PackedPass::kMeasure});
  }
}

}  // namespace ottava
