// AdamW with 8-bit moments. A step is three calls, none of which waits for the device:
//
//   add_squared_norm   for all gradients; sum the total across ranks afterwards, if there are any
//   judge              unscales, clips, and decides whether to skip
//   update             for each parameter group
#pragma once

#include <string_view>

#include "ottava/context.h"
#include "ottava/optim/jobs.h"
#include "ottava/optim/mastered.h"

namespace ottava::optim {

/// "fp8", "hif8", "mxfp8" or "fp32".
States parse_states(std::string_view name);

/// The size of the buffer for a parameter of `count` elements. Fill it with zeros to begin.
int64_t state_bytes(States states, int64_t count, bool amsgrad);

/// *total += weight * the gradients' squared norm. Give a gradient that n ranks hold weight 1/n.
void add_squared_norm(const Context& context, std::span<const Gradient> gradients, double weight,
                      double* total);

void judge(const Context& context, const Judgement& judgement);

/// Refuses what `update` cannot take.
void check_slot(const Slot& slot);

template <class Parameter>
void update(const Context& context, std::span<const Update<Parameter>> updates,
            const Settings& settings) {
  for (const Update<Parameter>& each : updates) check_slot(each.slot);
  if (!updates.empty()) context.run(UpdateJob<Parameter>{updates, settings});
}

/// Rounds to nearest. What `decode_moments` gave comes back exactly.
void encode_moments(const Context& context, States states, const MomentValues& moments);
void decode_moments(const Context& context, States states, const MomentValues& moments);

void accumulate(const Context& context, const Accumulation& accumulation);

}  // namespace ottava::optim
