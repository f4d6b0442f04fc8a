// The GPU that tests run on: a model of one on the host, or a real one.
#pragma once

#include "ottava/context.h"

namespace ottava::harness {

enum class Gpu : uint8_t { kHopper, kAda, kAmpere };

/// Makes a model current. A real GPU stays what it is.
void select_gpu(Gpu gpu);

/// Exactly `bytes` of arbitrary content that both the host and the GPU can reach.
Buffer allocate_shared(int64_t bytes);

/// Waits for the GPU, after which the host may read what it wrote.
void synchronize();

}  // namespace ottava::harness
