// The core's Context, served by PyTorch.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <span>

#include "ottava/context.h"

namespace ottava::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

/// One operator call on one device: PyTorch's allocator, current stream, threads and addmm.
class TorchContext final : public Context {
 public:
  explicit TorchContext(torch::stable::Device device);
  explicit TorchContext(const Tensor& tensor) : TorchContext(tensor.device()) {}

  [[nodiscard]] DeviceType device_type() const override;
  [[nodiscard]] void* stream() const override;
  [[nodiscard]] Buffer allocate(int64_t bytes) const override;
  void parallel_for(int64_t count, int64_t grain, const Range& body) const override;
  void host_gemm(const HostGemm& gemm) const override;

  /// An uninitialised contiguous tensor on this device.
  [[nodiscard]] Tensor empty(std::span<const int64_t> sizes, DType dtype) const;
  [[nodiscard]] Tensor empty(std::initializer_list<int64_t> sizes, DType dtype) const {
    return empty(std::span(sizes.begin(), sizes.size()), dtype);
  }

  /// What contexts made on this thread take as their observer.
  static inline thread_local Observer* thread_observer = nullptr;

  /// Refuses a tensor on another device.
  void require_here(const Tensor& tensor, const char* name) const;

 private:
  torch::stable::Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace ottava::binding
