// The AdamW update on the CPU, for any way of storing a parameter.
#pragma once

#include "cpu/isa.h"
#include "cpu/lanes.h"
#include "ottava/optim/jobs.h"

namespace ottava::cpu {

/// A run of several blocks lets the processor overlap their chains of scalar work.
template <class Parameter, int RunLength = kShareUnit>
void update(const Context& context, const optim::UpdateJob<Parameter>& job) {
  if (job.settings.verdict->skip != 0.0F) return;
  std::vector<optim::Coefficients> coefficients;
  coefficients.reserve(job.updates.size());
  for (const auto& each : job.updates) {
    coefficients.push_back(optim::begin_update(job.settings, each.slot));
  }

  const auto size = [&](size_t tensor) { return job.updates[tensor].slot.gradient.count; };
  optim::with_states(job.settings.states, [&]<class S>(S) {
    static_assert(RunLength % S::kBlock == 0, "a block belongs to one thread");
    for_each_share<RunLength>(context, job.updates.size(), size,
                              [&](size_t tensor, int64_t begin, int64_t end) {
                                vectorised([&] {
                                  // Copies, which the compiler knows that no store can change.
                                  const optim::Update<Parameter> each = job.updates[tensor];
                                  const optim::Coefficients with = coefficients[tensor];
                                  for (int64_t first = begin; first < end; first += RunLength) {
                                    optim::update_run<S, Lanes<RunLength>>(each, with, first);
                                  }
                                });
                              });
  });
}

}  // namespace ottava::cpu
