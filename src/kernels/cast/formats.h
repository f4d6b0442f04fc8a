// Dispatch on a format from inside a kernel.
#pragma once

#include "ottava/format.h"

namespace ottava {

/// `with_format` for code that is shared by the host and the GPU. `body` returns nothing.
template <size_t Row = 0, class Body>
OTTAVA_INLINE void with_format_in_kernel(const Format& format, const Body& body) {
  if constexpr (Row + 1 == kFormatCount) {
    body(FormatAt<Row>{});
  } else if (format == static_cast<Format>(Row)) {
    body(FormatAt<Row>{});
  } else {
    with_format_in_kernel<Row + 1>(format, body);
  }
}

}  // namespace ottava
