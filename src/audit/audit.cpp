// What an Audit asks of each cast and GEMM.
#include "ottava/audit.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <tuple>
#include <utility>

#include "audit/cost.h"
#include "ottava/backend/capabilities.h"
#include "ottava/backend/error.h"

namespace ottava {
namespace {

using audit::Encoded;
using audit::fetch;
using audit::Sample;
using audit::Values;

constexpr double kFp32Decibels = 144.0;

float fetch_number(const Context& context, const float* number) {
  if (number == nullptr) return 0.0F;
  return fetch(context, Matrix::dense(const_cast<float*>(number), DType::kF32, 1, 1))(0, 0);
}

// What each orientation's scales must come from; empty stands for the amaxes of its own blocks.
std::array<Values, 2> fetch_bases(const Context& context, const CastCall& call) {
  Values basis = fetch(context, call.options.basis);
  Values basis_t = fetch(context, call.options.basis_t);
  if (call.spec.block == call.spec.block.t()) {
    if (basis) basis_t = audit::transposed(context, basis);
    if (basis_t) basis = audit::transposed(context, basis_t);
  }
  if ((!call.out || basis) && (!call.out_t || basis_t)) return {basis, basis_t};
  if (call.spec.scaling.rule != ScaleRule::kDelayed || call.options.history == nullptr) return {};
  Values known(1, 1);
  known(0, 0) = fetch_number(context, call.options.history + History::kBasis);
  return {known, known};
}

// An amax that came with a cast is another kernel's result, so it is not taken on trust.
Values sound_basis(const Values& input, const CastSpec& spec, Values basis, bool is_shared) {
  if (!basis || !spec.scaling.needs_amax()) return basis;
  Values amaxes = audit::block_amaxes(input, spec.block);
  if (spec.scaling.rule == ScaleRule::kDelayed && History::fits(basis(0, 0), amaxes(0, 0))) {
    return basis;
  }
  if (is_shared)
    std::ranges::transform(amaxes.data, basis.data, amaxes.data.begin(), std::ranges::max);
  return amaxes;
}

std::string find_wrong_side_result(const Context& context, const CastOptions& options,
                                   const Values& input, float amax_before) {
  if (options.amax != nullptr && options.skip == nullptr) {
    float amax = options.accumulate_amax ? amax_before : 0.0F;
    for (const float value : input.data) amax = larger(amax, std::abs(value));
    const float actual = fetch_number(context, options.amax);
    // An earlier overflow stays in the amax until a step is taken.
    const bool overflowed = options.accumulate_amax && !std::isfinite(amax_before);
    if (overflowed ? std::isfinite(actual) : actual != amax) {
      return "the amax differs from the reference's";
    }
  }
  return audit::find_wrong_sum(input, fetch(context, options.column_sums),
                               options.column_sums.dtype);
}

std::string find_lost_overflow(const Context& context, const CastCall& call, const Values& input) {
  const Values sums = fetch(context, call.options.column_sums);
  if (sums && audit::all_finite(sums)) return "the bias gradient lost an overflow";
  for (const bool transposed : {false, true}) {
    const Quantized& out = transposed ? call.out_t : call.out;
    if (!out) continue;
    const Values values = audit::decoded(context, fetch(context, transposed ? out.t() : out));
    if (std::string fault = audit::find_made_finite(input, values); !fault.empty()) return fault;
  }
  return {};
}

struct Folding {
  CastSpec exact;
  CastSpec folded;
};

std::optional<Folding> folding_of(const Recipe& recipe, std::optional<Role> role) {
  if (!role) return {};
  const std::optional<CastSpec> exact = recipe.cast_of(*role);
  const std::optional<CastSpec> wide = folded(recipe).cast_of(*role);
  if (!exact || !wide || exact->block == wide->block) return {};
  return Folding{*exact, *wide};
}

// Twice the rounding of the result, of each operand that is rounded, and of the sum.
double rounding_tolerance(const Context& context, const GemmCall& call) {
  const double depth = std::sqrt(static_cast<double>(call.a.cols()));
  double error = audit::roundoff(call.out.dtype) + audit::roundoff(DType::kF32) * (64 + 4 * depth);
  for (const Operand* operand : {&call.a, &call.b}) {
    if (!operand->is_fp8) error += audit::roundoff(call.options.precision);
  }
  const Quantized& a = call.a.fp8;
  const Quantized& b = call.b.fp8;
  if (call.a.is_fp8 && call.b.is_fp8 &&
      has_native_gemm(capabilities(context).gemm_modes, a.format, a.block, b.format, b.block)) {
    // Tensor cores keep about 14 bits: over the whole sum if it is fast, else over short runs.
    error += 0x1p-14 * (call.options.fast ? larger(depth, 16.0) : 16.0);
  }
  return 2 * error;
}

bool exceeds_rounding(const audit::Deviation& deviation, double tolerance, DType dtype) {
  const double signal = larger(deviation.energy.signal, deviation.uncancelled_signal);
  const double underflow =
      audit::smallest_value(dtype) * std::sqrt(deviation.elements) + deviation.flushing;
  return !(std::sqrt(deviation.energy.noise) <= tolerance * std::sqrt(signal) + underflow);
}

Values values_of(const Context& context, const Operand& operand) {
  if (!operand.is_fp8) return fetch(context, operand.dense);
  return audit::decoded(context, fetch(context, operand.fp8));
}

size_t index_of(std::optional<GemmRole> gemm) {
  return gemm ? static_cast<size_t>(*gemm) : kGemmNames.size() - 1;
}

std::string name_of(std::optional<GemmRole> gemm) {
  return gemm ? std::string("the product for ") + kGemmNames[index_of(gemm)] : "a product";
}

std::string describe(const audit::Deviation& deviation, Baseline baseline, double tolerance) {
  std::ostringstream text;
  text.precision(3);
  text << "its relative error against the "
       << (baseline == Baseline::kUnquantised ? "unquantised" : "reference") << " product is "
       << deviation.energy.relative_error() << ", past the tolerance of " << tolerance
       << " (largest absolute error " << deviation.largest << ")";
  return text.str();
}

}  // namespace

double Energy::relative_error() const { return noise == 0.0 ? 0.0 : std::sqrt(noise / signal); }

double Energy::decibels() const {
  return noise == 0.0 ? kFp32Decibels : smaller(10 * std::log10(signal / noise), kFp32Decibels);
}

OperandFindings& OperandFindings::operator+=(const OperandFindings& other) {
  casts += other.casts;
  values += other.values;
  underflowed += other.underflowed;
  saturated += other.saturated;
  energy += other.energy;
  saturation_noise += other.saturation_noise;
  folding += other.folding;
  live_casts += other.live_casts;
  typical_decibels += other.typical_decibels;
  expected_decibels += other.expected_decibels;
  return *this;
}

Audit::Audit(Baseline baseline, const Recipe& recipe, std::optional<double> tolerance,
             Circumstances circumstances)
    : baseline_(baseline),
      recipe_(recipe),
      tolerance_(tolerance),
      circumstances_(circumstances),
      keeps_samples_(baseline == Baseline::kUnquantised || folding_of(recipe, kInput) ||
                     folding_of(recipe, kWeight) || folding_of(recipe, kGradOutput)),
      samples_(std::make_unique<audit::Samples>()) {
  require(tolerance.value_or(0.0) >= 0.0, "a tolerance must be a number from 0 up");
}

Audit::~Audit() = default;

void Audit::cast(const Context& context, const CastCall& call, const Work& work) {
  if (!call.input) return work();
  const std::array<Values, 2> bases = fetch_bases(context, call);
  const float amax_before = fetch_number(context, call.options.amax);
  work();

  const size_t layer = call.options.layer;
  const size_t role = call.options.role.value_or(kRoleCount);
  const std::string name = role == kRoleCount ? "an operand" : kOperandNames[role];
  Values input = fetch(context, call.input);
  const bool may_overflow = circumstances_.scales_loss && role == kGradOutput;
  const bool is_shared = circumstances_.shares_amaxes;
  if (const std::string fault = audit::find_non_finite(input); !fault.empty()) {
    if (!may_overflow) return fail(layer, name, fault);
    return fail(layer, "the cast of " + name, find_lost_overflow(context, call, input));
  }
  // Another rank's gradient overflowed.
  if (may_overflow && is_shared && !std::ranges::all_of(bases, audit::all_finite)) return;
  fail(layer, "the cast of " + name,
       find_wrong_side_result(context, call.options, input, amax_before));

  const std::optional<Folding> folding = folding_of(recipe_, call.options.role);
  for (const bool transposed : {false, true}) {
    const Quantized& out = transposed ? call.out_t : call.out;
    if (!out) continue;
    if (transposed) input = audit::transposed(context, input);
    const CastSpec spec = transposed ? call.spec.of_transpose() : call.spec;
    Encoded actual = fetch(context, out);
    const Values basis = sound_basis(input, call.spec, bases[transposed ? 1 : 0],
                                     is_shared && (call.options.basis || call.options.basis_t));
    // A cast that is skipped does not echo its given scales.
    if (call.options.skip != nullptr && call.spec.scaling.rule == ScaleRule::kGiven)
      actual.scales = basis;
    const Values values = audit::decoded(context, actual);
    std::string fault =
        audit::find_difference(actual, audit::reference_cast(context, input, spec, basis));
    if (fault.empty()) fault = audit::find_non_finite(values);  // rounded up past fp32's range
    if (!fault.empty()) {
      return fail(layer, "the cast of " + name + (transposed ? ", transposed" : ""), fault);
    }

    OperandFindings found = audit::measure_cast(context, input, call.spec, actual, values);
    Sample sample;
    if (folding) {
      const auto round_trip = [&](CastSpec other) {
        other.dither = spec.dither;
        return other.block == spec.block
                   ? values
                   : audit::decoded(context, audit::reference_cast(context, input, other));
      };
      const Values exact = round_trip(folding->exact);
      const Values wide = round_trip(folding->folded);
      found.folding = audit::energy_of(wide, exact);
      sample = {{}, audit::sample_of(context, exact), audit::sample_of(context, wide)};
    }
    if (keeps_samples_) {
      sample.source = audit::sample_of(context, input);
      samples_->keep(audit::sample_of(context, values), std::move(sample));
    }
    const std::scoped_lock lock(mutex_);
    findings_[layer].operands[role] += found;
  }
}

void Audit::matmul(const Context& context, const GemmCall& call, const Work& work) {
  audit::Terms terms{.bias = fetch(context, call.options.epilogue.bias)};
  if (call.options.epilogue.accumulate) terms.addend = fetch(context, call.out);
  work();

  const Values out = fetch(context, call.out);
  terms.a = values_of(context, call.a);
  terms.b = values_of(context, call.b);
  if (!vet_finiteness(context, call, terms, out)) return;

  const audit::Deviation deviation = audit::measure_gemm(context, terms, out);
  if (baseline_ == Baseline::kUnquantised || !tolerance_) {
    const double rounding = rounding_tolerance(context, call);
    if (exceeds_rounding(deviation, rounding, call.out.dtype)) {
      fail(call.options.layer, name_of(call.options.role),
           describe(deviation, Baseline::kDecoded, rounding));
    }
  }
  if (baseline_ == Baseline::kDecoded) record(call.options, deviation);
  if (keeps_samples_ && !call.options.is_group) {
    record(call.options, audit::measure_cost(context, *samples_, call, terms, out));
  }
}

void Audit::after_groups(const Context& context, const GroupedGemm& gemm,
                         std::span<const int32_t> ends) {
  if (!keeps_samples_ || !gemm.out || gemm.a.cols() == 0) return;
  const audit::Terms terms{values_of(context, gemm.a), values_of(context, gemm.b)};
  const Values out = fetch(context, gemm.out);
  if (!audit::all_finite(out)) return;  // the check of its group has reported that
  record(gemm.options, audit::measure_cost(context, *samples_, gemm, ends, terms, out));
}

// Whether the terms and the result are finite. If not, that is a fault or an overflow.
bool Audit::vet_finiteness(const Context& context, const GemmCall& call, const audit::Terms& terms,
                           const Values& out) {
  const GemmOptions& options = call.options;
  const std::string name = name_of(options.role);
  const bool may_overflow =
      circumstances_.scales_loss && options.role.value_or(GemmRole::kFprop) != GemmRole::kFprop;
  // Transposed experts take dW as X^T dY.
  const bool either_order = options.is_group && options.role == GemmRole::kWgrad;
  bool is_given = false;
  for (const auto& [part, values, is_gradient] :
       {std::tuple<const char*, const Values*, bool>{"the first operand of ", &terms.a, true},
        {"the second operand of ", &terms.b, either_order},
        {"the bias of ", &terms.bias, false},
        {"the addend of ", &terms.addend, true}}) {
    const std::string fault = audit::find_non_finite(*values);
    if (fault.empty()) continue;
    is_given = true;
    if (!may_overflow || !is_gradient) fail(options.layer, part + name, fault);
  }

  const std::string fault = audit::find_non_finite(out);
  if (!is_given && fault.empty()) return true;
  if (fault.empty() && out) {
    fail(options.layer, name, "its result is finite, so it lost an overflow");
  } else if (may_overflow && (is_given || audit::overflows(context, terms, out, call.out.dtype))) {
    const std::scoped_lock lock(mutex_);
    ++findings_[options.layer].gemms[index_of(options.role)].overflows;
  } else {
    fail(options.layer, name, fault);
  }
  return false;
}

void Audit::record(const GemmOptions& options, const audit::Deviation& deviation) {
  const double error = deviation.energy.relative_error();
  if (tolerance_ && !(error <= *tolerance_)) {
    fail(options.layer, name_of(options.role), describe(deviation, baseline_, *tolerance_));
  }
  const std::scoped_lock lock(mutex_);
  GemmFindings& found = findings_[options.layer].gemms[index_of(options.role)];
  ++found.calls;
  found.absolute_error = larger(found.absolute_error, deviation.largest);
  found.relative_error = larger(found.relative_error, error);
}

void Audit::record(const GemmOptions& options, const audit::Cost& cost) {
  if (baseline_ == Baseline::kUnquantised) record(options, cost.deviation);
  const std::scoped_lock lock(mutex_);
  GemmFindings& found = findings_[options.layer].gemms[index_of(options.role)];
  if (baseline_ == Baseline::kUnquantised && cost.is_partial) ++found.partial_calls;
  found.folding_error = larger(found.folding_error, cost.folding.relative_error());
}

std::map<size_t, Findings> Audit::findings() const {
  const std::scoped_lock lock(mutex_);
  return findings_;
}

Fault Audit::take_fault() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(fault_, {});
}

void Audit::fail(size_t layer, const std::string& subject, const std::string& fault) {
  const std::scoped_lock lock(mutex_);
  if (fault_.text.empty() && !fault.empty()) fault_ = {layer, subject + ": " + fault};
}

}  // namespace ottava
