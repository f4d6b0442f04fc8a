// The two passes of each write to a packed weight.
#include "ottava/packing.h"

#include <vector>

#include "ottava/cast.h"
#include "ottava/error.h"
#include "ottava/jobs.h"

namespace ottava {
namespace {

using optim::PackedParameter;
using optim::PackedPass;

int64_t block_count(const Packed& weight) {
  return weight.operand.scales.rows * weight.operand.scales.cols;
}

// Room for PackedParameter::exponents.
ScratchMatrix zero_words(const Context& context, int64_t count) {
  ScratchMatrix words(context, DType::kF32, 1, count);
  if (words) context.run(CopyJob{.to = words});
  return words;
}

void require_writable(const Packed& weight) {
  require(weight.remainder != nullptr || weight.count() == 0,
          "a packed weight needs its remainder to be written");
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

void unpack(const Context& context, const Packed& input, optim::Dense values) {
  if (input.count() > 0) context.run(UnpackJob{{input}, values});
}

void transpose(const Context& context, const Packed& input, const CastSpec& spec,
               const Quantized& out) {
  const Matrix& codes = input.operand.codes;
  if (codes && spec.block == spec.block.t()) return repack(context, input.operand.t(), out);
  const DType exact = input.remainder == nullptr ? DType::kBF16 : DType::kF32;
  const ScratchMatrix values(context, exact, codes.rows, codes.cols);
  unpack(context, input, {values.data, values.dtype});
  cast(context, values, spec, {}, out, {.role = kWeight});
}

void update(const Context& context, std::span<const optim::Update<Packed>> updates,
            const optim::Settings& settings) {
  int64_t blocks = 0;
  for (const auto& [weight, slot] : updates) {
    require_writable(weight);
    require(slot.gradient.count == weight.count(), "a gradient does not fit its packed weight");
    blocks += block_count(weight);
  }
  const ScratchMatrix words = zero_words(context, blocks);
  for (const PackedPass pass : {PackedPass::kMeasure, PackedPass::kStore}) {
    std::vector<optim::Update<PackedParameter>> passes;
    auto* next = static_cast<uint32_t*>(words.data);
    for (const auto& [weight, slot] : updates) {
      passes.push_back({{weight, next, pass}, slot});
      next += block_count(weight);
    }
    optim::Settings each = settings;
    each.rehearsal = pass == PackedPass::kMeasure;
    optim::update<PackedParameter>(context, passes, each);
  }
}

}  // namespace ottava
