// How far a cast or a GEMM lies from its reference.
#pragma once

#include <string>

#include "audit/reference.h"
#include "ottava/audit.h"

namespace ottava::audit {

/// Each returns the first fault that it finds, in words, or nothing.
std::string find_non_finite(const Values& values);
std::string find_made_finite(const Values& input, const Values& result);
std::string find_difference(const Encoded& actual, const Encoded& expected);
std::string find_wrong_sum(const Values& input, const Values& column_sums, DType dtype);

bool all_finite(const Values& values);
/// Whether the first row of `out` that is not finite has true values too large for `dtype`.
bool overflows(const Context& context, const Terms& terms, const Values& out, DType dtype);

/// The largest relative error of rounding to `dtype`, and its smallest value above zero.
double roundoff(DType dtype);
double smallest_value(DType dtype);

template <class T>
Energy energy_of(const Grid<T>& actual, const Grid<T>& expected) {
  Energy energy;
  for (size_t i = 0; i < expected.data.size(); ++i) {
    const double value = expected.data[i];
    energy += {value * value, (actual.data[i] - value) * (actual.data[i] - value)};
  }
  return energy;
}

/// What one orientation of a cast lost. `values` is `encoded`, decoded.
OperandFindings measure_cast(const Context& context, const Values& input, const CastSpec& spec,
                             const Encoded& encoded, const Values& values);

struct Deviation {
  Energy energy;
  double largest = 0.0;
  /// The signal that the GEMM has if its terms' signs are random. Rounding errors follow
  /// this, however much the terms cancel.
  double uncancelled_signal = 0.0;
  /// The most, by norm, that a device errs by taking subnormal operands and terms for zero.
  double flushing = 0.0;
  int64_t elements = 0;
};

/// Exact for a small GEMM. A large one's norm is estimated from all its elements, and its
/// worst rows are then worked out in full.
Deviation measure_gemm(const Context& context, const Terms& terms, const Values& out);

}  // namespace ottava::audit
