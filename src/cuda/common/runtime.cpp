// Errors of the CUDA runtime, and the list of devices.
#include "cuda/common/runtime.h"

#include <stdexcept>
#include <string>
#include <vector>

namespace ottava::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "describe a GPU");
  return value;
}

std::vector<Device> list_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "count the GPUs");
  std::vector<Device> devices;
  devices.reserve(count);
  for (int index = 0; index < count; ++index) {
    devices.push_back({index,
                       10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                           attribute(cudaDevAttrComputeCapabilityMinor, index),
                       attribute(cudaDevAttrMultiProcessorCount, index)});
  }
  return devices;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  std::string message =
      std::string("ottava could not ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". It needs compute capability 8.0 or later, among its CMAKE_CUDA_ARCHITECTURES";
  }
  throw std::runtime_error(message);
}

const Device& current_device() {
  static const std::vector<Device> devices = list_devices();
  int index = 0;
  check(cudaGetDevice(&index), "find the current GPU");
  return devices.at(index);
}

}  // namespace ottava::cuda
