// What this processor can do.
#include "ottava/backend/capabilities.h"
#include "cpu/common/isa.h"

namespace ottava {

namespace {

void describe(const Context& /*context*/, const CapabilitiesJob& job) {
  *job.result = {};
#if defined(__x86_64__)
  job.result->bf16_gemm = __builtin_cpu_supports("avx512bf16") != 0;
  job.result->fp32_output = job.result->decodes_in_gemm = job.result->bf16_gemm;
#endif
}

const bool registered = register_kernel(DeviceType::kCpu, &describe);

}  // namespace

const char* cpu_instruction_set() { return cpu::name_of(cpu::active_isa()); }

}  // namespace ottava
