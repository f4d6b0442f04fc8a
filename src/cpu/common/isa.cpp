// The choice of an instruction set.
#include "cpu/common/isa.h"

#include <cstdlib>
#include <string_view>

#include "ottava/backend/error.h"
#include "ottava/bits.h"

namespace ottava::cpu {
namespace {

Isa best_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

Isa choose_isa() {
  const char* wanted = std::getenv("OTTAVA_CPU_ISA");
  if (wanted == nullptr) return best_isa();
  for (const Isa isa : {Isa::kPortable, Isa::kAvx2, Isa::kAvx512}) {
    if (std::string_view(wanted) == name_of(isa)) return smaller(isa, best_isa());
  }
  refuse("OTTAVA_CPU_ISA is '", wanted, "'; it must be portable, avx2 or avx512");
}

}  // namespace

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

const char* name_of(Isa isa) {
  if (isa == Isa::kAvx512) return "avx512";
  return isa == Isa::kAvx2 ? "avx2" : "portable";
}

}  // namespace ottava::cpu
