// Looking up a GEMM in a device's table of modes.
#include <algorithm>

#include "ottava/backend/capabilities.h"

namespace ottava {

Capabilities capabilities(const Context& context) {
  Capabilities result;
  context.run(CapabilitiesJob{&result});
  return result;
}

bool has_native_gemm(GemmModes modes, Format a_format, Block a_block, Format b_format,
                     Block b_block) {
  if (!native_format(a_format) || !native_format(b_format)) return false;
  if (a_format == Format::kE5M2 && b_format == Format::kE5M2) return false;
  return std::ranges::any_of(
      modes, [&](const GemmMode& mode) { return mode.a == a_block && mode.b == b_block; });
}

}  // namespace ottava
