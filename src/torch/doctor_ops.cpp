// What `ottava doctor` asks of the library.
#include "ottava/backend/capabilities.h"
#include "views.h"

namespace ottava::binding {
namespace {

std::string instruction_set() { return cpu_instruction_set(); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) { library.def("cpu_instruction_set() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("cpu_instruction_set", TORCH_BOX(&instruction_set));
}

}  // namespace ottava::binding
