// The ways to store Adam's moments, and where they lie in one parameter's buffer.
//
// Checkpoints hold this buffer. A change to its offsets, or to a codec, needs a new version of the
// state.
#pragma once

#include "kernels/optim/codecs.h"
#include "kernels/optim/ranked_hif8.h"
#include "ottava/optim/adamw.h"

namespace ottava::optim {

struct Fp8States {
  static constexpr const char* kName = "fp8";
  static constexpr int kBlock = 128;
  using First = ScaledCodec<E4M3, float, Sign::kSigned>;
  using Second = FittedCodec;
};

struct HiF8States {
  static constexpr const char* kName = "hif8";
  static constexpr int kBlock = 128;
  using First = ScaledCodec<RankedHiF8, float, Sign::kSigned>;
  using Second = ScaledCodec<RankedHiF8, float, Sign::kUnsigned>;
};

struct MxFp8States {
  static constexpr const char* kName = "mxfp8";
  static constexpr int kBlock = 32;
  using First = ScaledCodec<E4M3, E8M0, Sign::kSigned>;
  using Second = ScaledCodec<E4M3, E8M0, Sign::kUnsigned>;
};

struct Fp32States {
  static constexpr const char* kName = "fp32";
  static constexpr int kBlock = 128;
};

template <class S>
inline constexpr bool kHasCodecs = !std::is_same_v<S, Fp32States>;

/// Calls `function` with a value of the states' type.
template <class Function>
decltype(auto) with_states(States states, Function&& function) {
  switch (states) {
    case States::kHiF8:
      return function(HiF8States{});
    case States::kMxFp8:
      return function(MxFp8States{});
    case States::kFp32:
      return function(Fp32States{});
    case States::kFp8:
      break;
  }
  return function(Fp8States{});
}

/// kPeak is AMSGrad's running maximum of the second moment.
enum class Moment : uint8_t { kFirst, kSecond, kPeak };

/// The elements of each moment in turn, then the scales of each in turn. All zero at first.
/// Blocks are consecutive elements of the flattened tensor; the last may be short.
template <class S>
struct MomentOffsets {
  int64_t count = 0;
  bool amsgrad = false;

  [[nodiscard]] OTTAVA_INLINE int64_t elements_at(int moment) const {
    return moment * round_up(count, kStatePadding) * (kHasCodecs<S> ? 1 : 4);
  }

  [[nodiscard]] OTTAVA_INLINE int64_t scales_at(int moment) const {
    const int64_t start = elements_at(moment_count(amsgrad));
    if constexpr (kHasCodecs<S>) {
      constexpr int64_t kScaleBytes = sizeof(typename S::First::Scale);
      static_assert(kScaleBytes == sizeof(typename S::Second::Scale), "scales are evenly spaced");
      return start + moment * ceil_div(count, S::kBlock) * kScaleBytes;
    } else {
      return start;
    }
  }

  [[nodiscard]] OTTAVA_INLINE int64_t bytes() const { return scales_at(moment_count(amsgrad)); }
};

}  // namespace ottava::optim
