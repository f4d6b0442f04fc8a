// A real GPU, through pinned host memory. Managed memory can hang a card that others have filled.
#include <cuda_runtime.h>

#include <stdexcept>

#include "harness/device.h"

namespace ottava::harness {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void select_gpu(Gpu /*gpu*/) {}

Buffer allocate_shared(int64_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, larger<int64_t>(bytes, 1), cudaHostAllocMapped));
  return {data, [](void* address) {
            cudaDeviceSynchronize();
            cudaFreeHost(address);
          }};
}

void synchronize() { check(cudaDeviceSynchronize()); }

}  // namespace ottava::harness
