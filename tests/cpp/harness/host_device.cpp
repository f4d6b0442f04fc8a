// The CUDA runtime of a machine with one model of each Gpu.
#include <cuda_runtime.h>

#include <array>
#include <cstring>
#include <new>

#include "harness/device.h"

namespace {

constexpr std::array kCapabilities = {90, 89, 80};  // in the order of Gpu
constexpr int kMultiprocessors = 1;                 // so that small grid-stride loops go round
int current = 0;

}  // namespace

const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid configuration"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kCapabilities.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  *value = kMultiprocessors;
  if (name == cudaDevAttrComputeCapabilityMajor) *value = kCapabilities.at(device) / 10;
  if (name == cudaDevAttrComputeCapabilityMinor) *value = kCapabilities.at(device) % 10;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t /*stream*/) {
  std::memset(address, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

namespace ottava::harness {

void select_gpu(Gpu gpu) { current = static_cast<int>(gpu); }

Buffer allocate_shared(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  return {operator new(bytes, kAlignment), [](void* data) { operator delete(data, kAlignment); }};
}

void synchronize() {}

}  // namespace ottava::harness
