// Reading and writing contiguous fp32, bf16 or fp16 elements.
//
// The dtype is not a template argument, because a branch for each run costs less than a kernel for
// each pair of a parameter's dtype and a gradient's.
#pragma once

#include "kernels/optim/run.h"
#include "ottava/optim/gradient.h"

namespace ottava::optim {

template <class Lanes>
OTTAVA_INLINE void prefetch_dense(const Dense& dense, Extent extent) {
  if (extent.count == 0) return;
  Lanes::prefetch(static_cast<const std::byte*>(dense.data) + extent.first * size_of(dense.dtype));
}

template <class Lanes, class T>
OTTAVA_INLINE void load_dense_as(const Dense& dense, Extent extent, Floats<Lanes>& values) {
  const auto stored = Lanes::read(static_cast<const T*>(dense.data) + extent.first, extent.count);
  OTTAVA_EACH_LANE
  for (int i = 0; i < Lanes::kCount; ++i) values[i] = to_float(stored[i]);
}

template <class Lanes>
OTTAVA_INLINE void load_dense(const Dense& dense, Extent extent, Floats<Lanes>& values) {
  if (dense.dtype == DType::kBF16) return load_dense_as<Lanes, BF16>(dense, extent, values);
  if (dense.dtype == DType::kF16) return load_dense_as<Lanes, F16>(dense, extent, values);
  load_dense_as<Lanes, float>(dense, extent, values);
}

/// The store (see update.h) of an ordinary parameter. It rounds to 16 bits stochastically.
struct DenseStore : Dense {
  template <class Lanes>
  OTTAVA_INLINE void prefetch(Extent extent) const {
    prefetch_dense<Lanes>(*this, extent);
  }

  template <class Lanes>
  OTTAVA_INLINE void load(Extent extent, Floats<Lanes>& values) const {
    load_dense<Lanes>(*this, extent, values);
  }

  template <class Lanes>
  OTTAVA_INLINE void store(Extent extent, const Floats<Lanes>& values,
                           const Seeds<Lanes>& seeds) const {
    if (dtype == DType::kBF16) return store_as<Lanes, BF16>(extent, values, seeds);
    if (dtype == DType::kF16) return store_as<Lanes, F16>(extent, values, seeds);
    Lanes::write(static_cast<float*>(data) + extent.first, values, extent.count);
  }

 private:
  template <class Lanes, class T>
  OTTAVA_INLINE void store_as(Extent extent, const Floats<Lanes>& values,
                              const Seeds<Lanes>& seeds) const {
    Run<T, Lanes::kCount> rounded;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      rounded[i].bits =
          round_stochastically<T>(values[i], noise(seeds[i], Stream::kParameter)).bits;
    }
    Lanes::write(static_cast<T*>(data) + extent.first, rounded, extent.count);
  }
};

}  // namespace ottava::optim
