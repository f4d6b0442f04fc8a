#include "ottava/processor.h"

#include "cpu/isa.h"

namespace ottava {

const char* cpu_instruction_set() { return cpu::name_of(cpu::active_isa()); }

}  // namespace ottava
