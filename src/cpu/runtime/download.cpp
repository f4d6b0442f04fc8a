// The host's own memory needs only a copy.

#include <cstring>

#include "ottava/backend/jobs.h"

namespace ottava::cpu {
namespace {

void copy_bytes(const Context& /*context*/, const DownloadJob& job) {
  std::memcpy(job.to, job.from, job.bytes);
}

const bool registered = register_kernel(DeviceType::kCpu, &copy_bytes);

}  // namespace
}  // namespace ottava::cpu
