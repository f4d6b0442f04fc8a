// AdamW with 8-bit moments. A step is three calls, none of which waits for the device:
//
//   add_squared_norm      for all gradients; then sum the total across ranks, if there are any
//   compute_step_status   unscales, clips, and decides whether to skip
//   update                for each parameter group
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "ottava/optim/gradient.h"

namespace ottava::optim {

/// The ways to store the moments.
enum class States : uint8_t { kFp8, kHiF8, kMxFp8, kFp32 };

inline constexpr std::array kAllStates = {States::kFp8, States::kHiF8, States::kMxFp8,
                                          States::kFp32};

/// Reads "fp8", "hif8", "mxfp8" or "fp32".
States parse_states(std::string_view name);

/// AMSGrad keeps the running maximum of the second moment as a third.
OTTAVA_INLINE constexpr int moment_count(bool amsgrad) { return amsgrad ? 3 : 2; }

/// A buffer of moments is aligned to this many bytes. Each moment in it is padded to a multiple of
/// this many elements.
inline constexpr int64_t kStatePadding = 16;

/// The size of the buffer for a parameter of `count` elements. Fill it with zeros to begin.
int64_t state_bytes(States states, int64_t count, bool amsgrad);

/// What the tensors of one parameter group share in one step.
struct Settings {
  double lr = 1e-3;
  const float* device_lr = nullptr;  ///< replaces `lr`, so that a CUDA graph can see it change
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  States states = States::kFp8;
  const StepStatus* status = nullptr;
};

/// All that a step needs of one parameter, apart from its values.
struct ParameterState {
  Gradient gradient;
  void* moments = nullptr;  ///< a buffer of state_bytes
  int64_t* step = nullptr;  ///< counts the updates so far
  /// Where this shard starts in the whole parameter, so that shards draw different rounding noise.
  uint32_t offset = 0;
  bool offloaded = false;  ///< whether `moments` is in pinned host memory
};

/// A 16-bit parameter with an fp32 master weight, for tensors small enough to afford one. The
/// update goes to `master`, and `parameter` is that rounded to nearest. An element that differs
/// from this was written to since the last step, and replaces its master weight.
struct WithMaster {
  Dense parameter;          ///< bf16 or fp16
  float* master = nullptr;  ///< fill it with zeros to begin
};

/// `Parameter` says how the values are stored: Dense, WithMaster, or Packed of packing.h.
template <class Parameter>
struct Update {
  Parameter parameter;
  ParameterState state;
};

/// Refuses a state that `update` cannot take.
void check_state(const ParameterState& state);

/// Takes one step for Dense or WithMaster parameters. A 16-bit Dense one is rounded stochastically.
template <class Parameter>
void update(const Context& context, std::span<const Update<Parameter>> updates,
            const Settings& settings);

/// One parameter's moments, both as they are stored and as fp32.
struct MomentValues {
  void* buffer = nullptr;
  float* values = nullptr;  ///< a row of `count` for each moment, as torch.optim.AdamW has them
  int64_t count = 0;
  bool amsgrad = false;
};

/// Encoding rounds to nearest, so what `decode_moments` gave comes back exactly.
void encode_moments(const Context& context, States states, const MomentValues& moments);
void decode_moments(const Context& context, States states, const MomentValues& moments);

}  // namespace ottava::optim
