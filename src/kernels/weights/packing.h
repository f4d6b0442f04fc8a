// Packing and unpacking, one run (see kernels/optim/run.h) at a time.
#pragma once

#include "kernels/optim/dense_store.h"
#include "kernels/weights/packed_store.h"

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

/// Carries out a PackJob.
struct Packer {
  using Job = PackJob;

  explicit Packer(const Job& job) : values(job.values), out{job.out}, key(job.key) {}

  [[nodiscard]] OTTAVA_INLINE int64_t count() const { return out.weight.count(); }

  template <class Lanes>
  OTTAVA_INLINE void run(int64_t first) const {
    if (out.pass == PackedPass::kMeasure && out.holds_whole_blocks<Lanes>()) return;
    const auto extent = optim::Extent::at<Lanes>(first, count());
    optim::Floats<Lanes> loaded;
    optim::load_dense<Lanes>(values, extent, loaded);
    out.round_and_store<Lanes>(extent, loaded, keyed_noise<Lanes>(key, first));
  }

  optim::Dense values;
  PackedStore out;
  const uint32_t* key;
};

/// Carries out an UnpackJob.
struct Unpacker {
  using Job = UnpackJob;

  explicit Unpacker(const Job& job) : input{job.input}, values(job.values), reading(job.reading) {}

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

  PackedStore input;
  optim::Dense values;
  Reading reading;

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

}  // namespace ottava
