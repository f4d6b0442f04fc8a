// A 16-bit parameter with an fp32 master weight, for tensors small enough to afford one.
//
// Stochastic rounding moves an element by a whole unit in the last place or not at all. For a norm
// weight near one, under a small learning rate, that noise is many times the update.
#pragma once

#include "kernels/optim/dense_store.h"
#include "ottava/optim/adamw.h"

namespace ottava::optim {

/// The store (see update.h) of such a parameter.
struct MasterStore : WithMaster {
  template <class Lanes>
  OTTAVA_INLINE void prefetch(Extent extent) const {
    prefetch_dense<Lanes>(parameter, extent);
  }

  template <class Lanes>
  OTTAVA_INLINE void load(Extent extent, Floats<Lanes>& values) const {
    if (parameter.dtype == DType::kBF16) return load_as<Lanes, BF16>(extent, values);
    load_as<Lanes, F16>(extent, values);
  }

  template <class Lanes>
  OTTAVA_INLINE void store(Extent extent, const Floats<Lanes>& values,
                           const Seeds<Lanes>& /*seeds*/) const {
    Lanes::write(master + extent.first, values, extent.count);
    if (parameter.dtype == DType::kBF16) return store_as<Lanes, BF16>(extent, values);
    store_as<Lanes, F16>(extent, values);
  }

 private:
  template <class Lanes, class T>
  OTTAVA_INLINE void load_as(Extent extent, Floats<Lanes>& values) const {
    const auto seen =
        Lanes::read(static_cast<const T*>(parameter.data) + extent.first, extent.count);
    const auto held = Lanes::read(master + extent.first, extent.count);
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) {
      const float written = to_float(seen[i]);
      const float exact = held[i];
      values[i] = from_float<T>(exact).bits == seen[i].bits ? exact : written;
    }
  }

  template <class Lanes, class T>
  OTTAVA_INLINE void store_as(Extent extent, const Floats<Lanes>& values) const {
    Run<T, Lanes::kCount> rounded;
    OTTAVA_EACH_LANE
    for (int i = 0; i < Lanes::kCount; ++i) rounded[i].bits = from_float<T>(values[i]).bits;
    Lanes::write(static_cast<T*>(parameter.data) + extent.first, rounded, extent.count);
  }
};

}  // namespace ottava::optim
