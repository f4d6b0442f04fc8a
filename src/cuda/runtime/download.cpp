// Device memory to the host.

#include "cuda/common/runtime.h"
#include "ottava/backend/jobs.h"

namespace ottava::cuda {
namespace {

void copy_to_host(const Context& context, const DownloadJob& job) {
  check(cudaMemcpyAsync(job.to, job.from, job.bytes, cudaMemcpyDeviceToHost, stream_of(context)),
        "copy to the host");
  check(cudaStreamSynchronize(stream_of(context)), "wait for the GPU");
}

const bool registered = register_kernel(DeviceType::kCuda, &copy_to_host);

}  // namespace
}  // namespace ottava::cuda
