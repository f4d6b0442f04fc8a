// Runs a CUDA grid on the host.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

namespace ottava::harness {

struct Index {
  unsigned x;
};

extern Index threadIdx;
extern Index blockIdx;
extern Index blockDim;
extern Index gridDim;

/// Calls `kernel` once for each thread. Aborts if threads wait at barriers that never fill.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

/// Waits for all threads of the block that have not returned.
void meet_block();

/// Waits for all 32 lanes, which `mask` must name, and gives the value of each.
const std::array<uint64_t, 32>& meet_warp(unsigned mask, uint64_t value);

/// Aborts on shared memory, which is static here, as a GPU's instructions for global memory do.
void require_global(const void* address);

}  // namespace ottava::harness
