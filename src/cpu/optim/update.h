// The AdamW update on the CPU, for any store.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/optim/lanes.h"
#include "kernels/optim/adamw_rule.h"
#include "kernels/optim/update.h"
#include "ottava/backend/optim.h"

namespace ottava::cpu {

/// A run of several blocks lets the processor overlap their chains of scalar work.
template <class Store, class Parameter, int RunLength = kShareUnit>
void update(const Context& context, const optim::UpdateJob<Parameter>& job) {
  if (job.settings.status->skip != 0.0F) return;
  std::vector<optim::Coefficients> coefficients;
  coefficients.reserve(job.updates.size());
  for (const auto& each : job.updates) {
    coefficients.push_back(optim::begin_update(job.settings, each.state, job.measure_pass));
  }

  const auto size = [&](size_t tensor) { return job.updates[tensor].state.gradient.count; };
  optim::with_states(job.settings.states, [&]<class S>(S) {
    static_assert(RunLength % S::kBlock == 0, "a block belongs to one thread");
    for_each_share<RunLength>(
        context, job.updates.size(), size, [&](size_t tensor, int64_t begin, int64_t end) {
          vectorised([&] {
            // Copies, which the compiler knows that no store can change.
            const Store store{job.updates[tensor].parameter};
            const optim::ParameterState state = job.updates[tensor].state;
            const optim::Coefficients with = coefficients[tensor];
            for (int64_t first = begin; first < end; first += RunLength) {
              optim::update_run<Lanes<RunLength>>(optim::AdamWRule<S>{state, with}, store, first);
            }
          });
        });
  });
}

}  // namespace ottava::cpu
