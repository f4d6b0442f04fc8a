// A ready-made Context for programs on the CPU. Link with ottava::host.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// Memory from operator new, threads from OpenMP (see OMP_NUM_THREADS), and a vectorised GEMM
/// whose result does not depend on their number. Override `host_gemm` to use your own BLAS.
class HostContext : public Context {
 public:
  [[nodiscard]] DeviceType device_type() const override { return DeviceType::kCpu; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] Buffer allocate(int64_t bytes) const override;
  void parallel_for(int64_t count, int64_t grain, const Range& body) const override;
  void host_gemm(const HostGemm& gemm) const override;
};

}  // namespace ottava
