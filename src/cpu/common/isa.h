// One source, compiled for each instruction set and chosen when the library loads.
#pragma once

#include <cstdint>

namespace ottava::cpu {

enum class Isa : uint8_t { kPortable, kAvx2, kAvx512 };

/// The best that this processor has, or a lower one named by the environment's OTTAVA_CPU_ISA.
Isa active_isa();

const char* name_of(Isa isa);

namespace detail {

// Flattening compiles `body` and all that it calls into each of these. Unlike building a file
// three times, it cannot leak a wide copy of an inline function to the rest of the program.
template <class Body>
__attribute__((flatten, noinline)) void run_portable(const Body& body) {
  body();
}

#if defined(__x86_64__)
template <class Body>
__attribute__((flatten, target("avx2,fma,bmi2"))) void run_avx2(const Body& body) {
  body();
}

template <class Body>
__attribute__((flatten, target("avx2,fma,bmi2,avx512f,avx512bw,avx512dq,avx512vl"))) void
run_avx512(const Body& body) {
  body();
}
#endif

}  // namespace detail

/// Runs `body`, compiled for the active instruction set. Wrap a tile's work, not an element's.
template <class Body>
void vectorised(const Body& body) {
#if defined(__x86_64__)
  const Isa isa = active_isa();
  if (isa == Isa::kAvx512) return detail::run_avx512(body);
  if (isa == Isa::kAvx2) return detail::run_avx2(body);
#endif
  detail::run_portable(body);
}

}  // namespace ottava::cpu
