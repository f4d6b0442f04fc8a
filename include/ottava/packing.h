// Packing a weight, reading it, and stepping it with AdamW.
#pragma once

#include "ottava/optim/adamw.h"
#include "ottava/packed_parameter.h"

namespace ottava {

/// The noise of each element of a run, drawn from a key on the device.
template <class Lanes>
OTTAVA_INLINE optim::Seeds<Lanes> keyed_noise(const uint32_t* key, int64_t first) {
  optim::Seeds<Lanes> noises;
  const bool stochastic = key != nullptr;
  const uint32_t mixed = stochastic ? optim::noise_key(*key) : 0;
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) {
    const uint32_t seed = optim::noise_seed(mixed, static_cast<uint32_t>(first) + i);
    noises[i] = stochastic ? optim::noise(seed, optim::Stream::kParameter) : optim::kNoNoise;
  }
  return noises;
}

/// One pass of PackedParameter over all elements.
struct PackJob {
  static constexpr const char* kName = "pack weight";
  optim::Dense values;
  optim::PackedParameter out;     ///< not empty, and with a remainder
  const uint32_t* key = nullptr;  ///< see `pack`

  [[nodiscard]] OTTAVA_INLINE int64_t count() const { return out.weight.count(); }

  template <class Lanes>
  OTTAVA_INLINE void run(int64_t first) const {
    if (out.pass == optim::PackedPass::kMeasure && out.holds_whole_blocks<Lanes>()) return;
    const auto extent = optim::Extent::at<Lanes>(first, count());
    optim::Floats<Lanes> loaded;
    values.load<Lanes>(extent, loaded);
    out.round_and_store<Lanes>(extent, loaded, keyed_noise<Lanes>(key, first));
  }
};

/// Consecutive elements of a packed weight.
struct Reading {
  int64_t first = 0;
  int64_t count = 0;
  const uint32_t* key = nullptr;  ///< for a 16-bit result; see `pack`
};

struct UnpackJob {
  static constexpr const char* kName = "unpack weight";
  optim::PackedParameter input;
  optim::Dense values;
  Reading reading;

  [[nodiscard]] OTTAVA_INLINE int64_t count() const { return reading.count; }

  template <class Lanes>
  OTTAVA_INLINE void run(int64_t first) const {
    const auto extent = optim::Extent::at<Lanes>(first, count());
    optim::Floats<Lanes> loaded;
    input.load<Lanes>({reading.first + first, extent.count}, loaded);
    if (values.dtype == DType::kBF16) return write<Lanes, BF16>(extent, loaded);
    if (values.dtype == DType::kF16) return write<Lanes, F16>(extent, loaded);
    Lanes::write(static_cast<float*>(values.data) + first, loaded, extent.count);
  }

 private:
  template <class Lanes, class T>
  OTTAVA_INLINE void write(optim::Extent extent, const optim::Floats<Lanes>& loaded) const {
    const optim::Seeds<Lanes> noises =
        keyed_noise<Lanes>(reading.key, reading.first + extent.first);
    optim::Run<T, Lanes::kCount> rounded;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      rounded[i].bits = optim::round_stochastically<T>(loaded[i], noises[i]).bits;
    }
    Lanes::write(static_cast<T*>(values.data) + extent.first, rounded, extent.count);
  }
};

/// Rounds contiguous `values` into `out`, whose padding must be zero. It rounds to nearest, or
/// stochastically if there is a `key` on the device to draw the noise from.
void pack(const Context& context, optim::Dense values, const Packed& out,
          const uint32_t* key = nullptr);

/// Writes contiguous values: exactly in fp32, and in the 16-bit dtypes rounded as `pack` rounds.
void unpack(const Context& context, const Packed& input, optim::Dense values, Reading reading);

/// Writes the operand of the transpose: the same codes if blocks are square, else a new cast.
void transpose(const Context& context, const Packed& input, const CastSpec& spec,
               const Quantized& out);

/// optim::update for packed weights, each with a remainder. It leaves the next step's codes.
void update(const Context& context, std::span<const optim::Update<Packed>> updates,
            const optim::Settings& settings);

}  // namespace ottava
