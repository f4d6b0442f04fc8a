// The AdamW update on the CPU, for any way of storing a parameter.
#pragma once

#include "cpu/isa.h"
#include "cpu/lanes.h"
#include "ottava/optim/jobs.h"

namespace ottava::cpu {

template <class Parameter>
void update(const Context& context, const optim::UpdateJob<Parameter>& job) {
  if (job.settings.verdict->skip != 0.0F) return;
  std::vector<optim::Coefficients> coefficients;
  coefficients.reserve(job.updates.size());
  for (const auto& each : job.updates) {
    coefficients.push_back(optim::begin_update(job.settings, each.slot));
  }

  const auto size = [&](size_t tensor) { return job.updates[tensor].slot.gradient.count; };
  optim::with_states(job.settings.states, [&]<class S>(S) {
    static_assert(kShareUnit % S::kBlock == 0, "a block belongs to one thread");
    for_each_share(context, job.updates.size(), size,
                   [&](size_t tensor, int64_t begin, int64_t end) {
                     vectorised([&] {
                       // Copies, which the compiler knows that no store can change.
                       const optim::Update<Parameter> each = job.updates[tensor];
                       const optim::Coefficients with = coefficients[tensor];
                       for (int64_t first = begin; first < end; first += S::kBlock) {
                         optim::update_run<S, Lanes<S::kBlock>>(each, with, first);
                       }
                     });
                   });
  });
}

}  // namespace ottava::cpu
