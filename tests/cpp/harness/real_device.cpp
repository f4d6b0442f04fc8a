// A real GPU, through managed memory.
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
  check(cudaMallocManaged(&data, larger<int64_t>(bytes, 1)));
  return {data, [](void* address) {
            cudaDeviceSynchronize();
            cudaFree(address);
          }};
}

void synchronize() { check(cudaDeviceSynchronize()); }

}  // namespace ottava::harness
