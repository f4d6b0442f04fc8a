// What the CPU back end has chosen on this machine.
#pragma once

namespace ottava {

/// "portable", "avx2" or "avx512".
const char* cpu_instruction_set();

}  // namespace ottava
