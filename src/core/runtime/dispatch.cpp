// The table from jobs to kernels, and loading of the CUDA back end.
#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "ottava/context.h"

namespace ottava::detail {
namespace {

// Filled while a library loads, and only read afterwards.
std::unordered_map<std::string_view, AnyKernel>& kernels(DeviceType device) {
  static std::array<std::unordered_map<std::string_view, AnyKernel>, 2> tables;
  return tables[static_cast<size_t>(device)];
}

// CUDA lives in a library of its own, so that this one loads where there is no driver.
// Returns why it did not load, or nothing.
std::string load_cuda() {
  if (!kernels(DeviceType::kCuda).empty()) return {};
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_cuda), &self);
  const auto library = std::filesystem::path(self.dli_fname).replace_filename("libottava_cuda.so");
  if (!std::filesystem::exists(library)) {
    return "this build of ottava has no CUDA back end. Put the CUDA toolkit's nvcc on PATH and "
           "build again from the source folder: pip install --force-reinstall --no-deps .";
  }
  if (dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr) return {};
  return std::string("ottava's CUDA back end did not load: ") + dlerror() +
         ". It needs the major version of CUDA that it was built with.";
}

}  // namespace

void add_kernel(DeviceType device, std::string_view job, AnyKernel kernel) {
  kernels(device)[job] = kernel;
}

AnyKernel find_kernel(DeviceType device, std::string_view job) {
  if (device == DeviceType::kCuda) {
    static const std::string failure = load_cuda();
    if (!failure.empty()) throw std::runtime_error(failure);
  }
  const auto found = kernels(device).find(job);
  if (found == kernels(device).end()) {
    throw std::logic_error("this device has no kernel for: " + std::string(job));
  }
  return found->second;
}

}  // namespace ottava::detail
