// The CUDA runtime: errors, the current device and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <limits>

#include "ottava/backend/error.h"
#include "ottava/context.h"

#define OTTAVA_DEVICE __device__ __forceinline__

namespace ottava::cuda {

/// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

struct Device {
  int index;
  int capability;  ///< 90 for compute capability 9.0
  int multiprocessors;
};

const Device& current_device();

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream());
}

/// Queues `kernel` on the context's stream, over a one-dimensional grid that is not empty.
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
            const Arguments&... arguments) {
  require(blocks <= std::numeric_limits<int32_t>::max(), "a tensor is too large for CUDA's grid");
  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(blocks);
  config.blockDim.x = static_cast<unsigned>(threads);
  config.stream = stream_of(context);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

/// How many blocks a grid-stride loop over `items` needs: at most what the device holds at once.
inline int64_t resident_blocks(int64_t items, int threads, int blocks_per_multiprocessor) {
  return smaller<int64_t>(ceil_div(items, threads),
                          current_device().multiprocessors * blocks_per_multiprocessor);
}

}  // namespace ottava::cuda
