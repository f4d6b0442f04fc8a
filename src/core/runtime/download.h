// Reading a device's memory from the host.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// A copy in host memory, with the strides of the original.
ScratchMatrix download(const Context& context, const Matrix& matrix);

}  // namespace ottava
