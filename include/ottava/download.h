// Reading a device's memory from the host.
#pragma once

#include "ottava/context.h"

namespace ottava {

/// The one job that waits for the device: `to` is filled when it returns.
struct DownloadJob {
  static constexpr const char* kName = "download";
  const void* from;  ///< on the device
  void* to;          ///< on the host
  int64_t bytes;     ///< not zero
};

/// A copy in host memory, with the strides of the original.
ScratchMatrix download(const Context& context, const Matrix& matrix);

}  // namespace ottava
