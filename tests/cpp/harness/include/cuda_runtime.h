// Stands in for CUDA's header, so that kernels and their launchers compile as host C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>

#include "harness/grid.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

// Aligned as on the device, so that UndefinedBehaviorSanitizer checks each wide access.
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};

using ottava::harness::blockDim;
using ottava::harness::blockIdx;
using ottava::harness::gridDim;
using ottava::harness::threadIdx;

inline void __syncthreads() { ottava::harness::meet_block(); }
inline void __syncwarp(unsigned mask = ~0U) { ottava::harness::meet_warp(mask, 0); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, &ottava::harness::meet_warp(mask, bits)[lane % 32], sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  for (const uint64_t other : ottava::harness::meet_warp(mask, value)) {
    if (other > value) value = static_cast<unsigned>(other);
  }
  return value;
}

inline unsigned __reduce_min_sync(unsigned mask, unsigned value) {
  return ~__reduce_max_sync(mask, ~value);
}

inline int __any_sync(unsigned mask, int predicate) {
  return static_cast<int>(__reduce_max_sync(mask, predicate != 0 ? 1 : 0));
}

inline unsigned __match_any_sync(unsigned mask, unsigned value) {
  const auto& values = ottava::harness::meet_warp(mask, value);
  unsigned peers = 0;
  for (int lane = 0; lane < 32; ++lane) peers |= values[lane] == value ? 1U << lane : 0;
  return peers & mask;
}

template <class T>
void __stwb(T* address, T value) {
  ottava::harness::require_global(address);
  *address = value;
}

inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, *address < value ? value : *address);
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return std::exchange(*address, *address + value);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return ((a > b ? a : b) & 0xFFFF0000U) | ((a << 16 > b << 16 ? a : b) & 0xFFFFU);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline int __popc(unsigned value) { return std::popcount(value); }
inline int __clz(int value) { return std::countl_zero(static_cast<unsigned>(value)); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount
};
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  *device = host;
  return cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert(sizeof(std::tuple<Parameters...>) <= 32764, "a kernel's arguments are too large");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments travel as bytes");
  if (config->gridDim.x == 0 || config->blockDim.x == 0 || config->blockDim.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const std::tuple<Parameters...> parameters(std::forward<Arguments>(arguments)...);
  ottava::harness::run_grid(config->gridDim.x, config->blockDim.x,
                            [&] { std::apply(kernel, parameters); });
  return cudaSuccess;
}
