// What each GPU can do.
#include "ottava/backend/capabilities.h"
#include "cuda/common/runtime.h"
#include "cuda/gemm/call.h"

namespace ottava::cuda {

namespace {

GemmModes gemm_modes(int capability) {
  // cuBLASLt has the outer-vector, 1x128 and 128x128 scale modes on Hopper alone.
  if (capability == 90 && knows_scale_modes()) return kHopperGemmModes;
  if (capability >= 89) return kTensorwiseGemmModes;
  return {};
}

void describe(const Context& /*context*/, const CapabilitiesJob& job) {
  const int capability = current_device().capability;
  *job.result = {.gemm_modes = gemm_modes(capability),
                 .bf16_gemm = true,
                 .fp32_output = true,
                 .casts_in_gate = capability >= 89};
}

const bool registered = register_kernel(DeviceType::kCuda, &describe);

}  // namespace

}  // namespace ottava::cuda
