// An observer that checks a layer's casts and GEMMs, and measures what FP8 loses in them.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "ottava/observer.h"
#include "ottava/recipe.h"

namespace ottava {

/// What a GEMM is compared with, in double precision.
enum class Baseline : uint8_t {
  kDecoded,      ///< the GEMM of its own operands: finds faults of a kernel or a device
  kUnquantised,  ///< the GEMM of what they were cast from, on a sample: FP8's own cost
};

/// A sum of squared errors, beside that of the values which they are errors of.
struct Energy {
  double signal = 0.0;
  double noise = 0.0;

  Energy& operator+=(const Energy& other) {
    signal += other.signal;
    noise += other.noise;
    return *this;
  }
  [[nodiscard]] double relative_error() const;
  /// The signal-to-noise ratio, up to the 144 dB that fp32 resolves.
  [[nodiscard]] double decibels() const;
};

/// Sums over the casts of one role. Each orientation counts as a cast.
struct OperandFindings {
  int64_t casts = 0;
  int64_t values = 0;
  int64_t underflowed = 0;  ///< values that became zero
  int64_t saturated = 0;    ///< values past the largest code
  Energy energy;
  double saturation_noise = 0.0;  ///< the part of the noise that is theirs
  Energy folding;                 ///< folded MX blocks against exact ones

  /// Outliers dominate `energy`, and are cast well. So each cast that is not all zeros also
  /// adds the mean decibels of its rows or of its columns, whichever is lower, and what its
  /// format gives on Gaussian data.
  int64_t live_casts = 0;
  double typical_decibels = 0.0;
  double expected_decibels = 0.0;

  OperandFindings& operator+=(const OperandFindings& other);
};

/// The worst errors over all calls of one of a layer's GEMMs.
struct GemmFindings {
  int64_t calls = 0;
  /// Calls with an operand whose cast was not observed, so that its error is not included.
  int64_t partial_calls = 0;
  int64_t overflows = 0;        ///< further calls, in which a scaled gradient was not finite
  double absolute_error = 0.0;  ///< the largest, in the rows that were worked out in full
  double relative_error = 0.0;  ///< by norm
  double folding_error = 0.0;   ///< by norm: folded MX blocks against exact ones
};

/// The last element of each array holds the calls that came without a name.
struct Findings {
  std::array<OperandFindings, kRoleCount + 1> operands;
  std::array<GemmFindings, 4> gemms;
};

inline constexpr std::array kOperandNames = {"input", "weight", "grad_output", "other"};
inline constexpr std::array kGemmNames = {"output", "grad_input", "grad_weight", "other"};

struct Fault {
  size_t layer = 0;
  std::string text;  ///< empty if there is no fault
};

/// What goes on around a layer, and so is no fault of it.
struct Circumstances {
  /// A cast's basis may also cover other ranks' values, and so need only reach the amax of these.
  bool shares_amaxes = false;
  /// A loss scaler skips the steps whose gradients are not finite. So a gradient may arrive that
  /// way, and must then stay so, or may pass its dtype's range.
  bool scales_loss = false;
};

namespace audit {
class Samples;
template <class T>
struct Grid;
struct Terms;
struct Cost;
struct Deviation;
}  // namespace audit

/// Every code and scale must equal a scalar reference's, every GEMM must lie near a
/// double-precision one, and nothing may be NaN or infinite. Waits for the device at each
/// call, and changes no result. Threads may share it, and so may layers that run together under
/// one recipe: see CastOptions::layer.
class Audit final : public Observer {
 public:
  /// `recipe` is the layer's own, before `resolve`; with it, folding is measured on any device.
  /// `tolerance` bounds a GEMM's relative error against the baseline. Unless that replaces it,
  /// the bound against kDecoded is what rounding explains.
  explicit Audit(Baseline baseline = Baseline::kDecoded, const Recipe& recipe = {},
                 std::optional<double> tolerance = {}, Circumstances circumstances = {});
  ~Audit() override;

  void cast(const Context& context, const CastCall& call, const Work& work) override;
  void matmul(const Context& context, const GemmCall& call, const Work& work) override;
  void after_groups(const Context& context, const GroupedGemm& gemm,
                    std::span<const int32_t> ends) override;

  /// What was found so far, by the index of each layer that was seen.
  [[nodiscard]] std::map<size_t, Findings> findings() const;
  /// The first fault since the last call of this function.
  [[nodiscard]] Fault take_fault();

 private:
  bool vet_finiteness(const Context& context, const GemmCall& call, const audit::Terms& terms,
                      const audit::Grid<float>& out);
  void record(const GemmOptions& options, const audit::Deviation& deviation);
  void record(const GemmOptions& options, const audit::Cost& cost);
  void fail(size_t layer, const std::string& subject, const std::string& fault);

  Baseline baseline_;
  Recipe recipe_;
  std::optional<double> tolerance_;
  Circumstances circumstances_;
  bool keeps_samples_;
  std::unique_ptr<audit::Samples> samples_;
  mutable std::mutex mutex_;
  std::map<size_t, Findings> findings_;
  Fault fault_;
};

}  // namespace ottava
