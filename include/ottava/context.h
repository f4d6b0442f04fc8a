// What the library borrows from its caller, and how work reaches a back end.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "ottava/matrix.h"

namespace ottava {

enum class DeviceType : uint8_t { kCpu, kCuda };

/// Scratch memory. On CUDA it may be released while work that uses it is queued on the stream.
using Buffer = std::shared_ptr<void>;

/// out = alpha * a * b^T + bias, added to `out` if `accumulate`. All are fp32 or all are bf16 or
/// fp16, row-major or column-major. `bias` is one row or absent, and absent if `accumulate`.
struct HostGemm {
  Matrix a;
  Matrix b;
  Matrix out;
  Matrix bias;
  double alpha = 1.0;
  bool accumulate = false;
};

class Observer;

/// A device, with the caller's allocator, stream, thread pool and host GEMM.
/// On CUDA, the device must be current for as long as the context is in use.
class Context {
 public:
  using Range = std::function<void(int64_t begin, int64_t end)>;

  Context() = default;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  [[nodiscard]] virtual DeviceType device_type() const = 0;
  /// The cudaStream_t that takes all CUDA work.
  [[nodiscard]] virtual void* stream() const = 0;
  /// Uninitialised device memory, aligned to 64 bytes on the CPU and to 256 on CUDA.
  [[nodiscard]] virtual Buffer allocate(int64_t bytes) const = 0;
  /// Calls `body` on disjoint ranges that cover [0, count), of about `grain` or more each.
  virtual void parallel_for(int64_t count, int64_t grain, const Range& body) const = 0;
  virtual void host_gemm(const HostGemm& gemm) const = 0;

  /// Hands a job (see jobs.h) to this device's kernel for it.
  template <class Job>
  void run(const Job& job) const;

  /// If set, it sees every cast and GEMM; see observer.h.
  Observer* observer = nullptr;
};

/// A row-major matrix in scratch memory.
struct ScratchMatrix : Matrix {
  ScratchMatrix() = default;
  ScratchMatrix(const Context& context, DType type, int64_t row_count, int64_t col_count)
      : buffer(context.allocate(row_count * col_count * size_of(type))) {
    Matrix::operator=(dense(buffer.get(), type, row_count, col_count));
  }

  Buffer buffer;
};

namespace detail {
using AnyKernel = void (*)();
void add_kernel(DeviceType device, std::string_view job, AnyKernel kernel);
/// Loads the CUDA back end when it is first needed. Throws if there is no such kernel.
AnyKernel find_kernel(DeviceType device, std::string_view job);
}  // namespace detail

template <class Job>
using Kernel = void (*)(const Context&, const Job&);

/// A back end offers a kernel with `const bool registered = register_kernel(device, &kernel);`.
template <class Job>
bool register_kernel(DeviceType device, Kernel<Job> kernel) {
  detail::add_kernel(device, Job::kName, reinterpret_cast<detail::AnyKernel>(kernel));
  return true;
}

template <class Job>
void Context::run(const Job& job) const {
  reinterpret_cast<Kernel<Job>>(detail::find_kernel(device_type(), Job::kName))(*this, job);
}

}  // namespace ottava
