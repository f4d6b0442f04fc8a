#include "context.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <vector>

#include "ottava/backend/error.h"

namespace ottava::binding {
namespace {

int32_t shim_dtype(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return aoti_torch_dtype_float32();
    case DType::kBF16:
      return aoti_torch_dtype_bfloat16();
    case DType::kF16:
      return aoti_torch_dtype_float16();
    case DType::kE8M0:
      return torch_dtype_float8_e8m0fnu();
    case DType::kByte:
      break;
  }
  return aoti_torch_dtype_uint8();
}

Tensor borrow_on_host(const Matrix& matrix) {
  const std::array sizes = {matrix.rows, matrix.cols};
  const std::array strides = {matrix.row_stride, matrix.col_stride};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      matrix.data, 2, sizes.data(), strides.data(), 0, shim_dtype(matrix.dtype),
      aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// Faulting in a fresh result 4 KiB at a time can take several times as long as computing it.
void ask_for_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data));
  const int64_t offset = round_up(address, kHugePage) - address;
  const int64_t length = (bytes - offset) / kHugePage * kHugePage;
  if (length > 0) madvise(static_cast<std::byte*>(data) + offset, length, MADV_HUGEPAGE);
}

}  // namespace

TorchContext::TorchContext(torch::stable::Device device) : device_(device) {
  require(device.is_cpu() || device.is_cuda(), "ottava runs on CPU and CUDA tensors only");
  if (device.is_cuda()) guard_.emplace(device.index());
  observer = thread_observer;
}

DeviceType TorchContext::device_type() const {
  return device_.is_cuda() ? DeviceType::kCuda : DeviceType::kCpu;
}

void* TorchContext::stream() const {
  // Looked up rather than linked, because a CPU-only torch lacks this part of the stable ABI.
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto current_stream = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  require(current_stream != nullptr, "this torch was built without CUDA");
  void* result = nullptr;
  TORCH_ERROR_CODE_CHECK(current_stream(device_.index(), &result));
  return result;
}

Buffer TorchContext::allocate(int64_t bytes) const {
  const auto tensor = std::make_shared<Tensor>(empty({bytes}, DType::kByte));
  return {tensor, tensor->data_ptr()};
}

void TorchContext::parallel_for(int64_t count, int64_t grain, const Range& body) const {
  if (count <= grain) return body(0, count);
  torch::stable::parallel_for(0, count, grain, body);
}

void TorchContext::host_gemm(const HostGemm& gemm) const {
  const Tensor out = borrow_on_host(gemm.out);
  const Tensor addend = gemm.bias ? borrow_on_host(gemm.bias) : out;
  const double beta = gemm.bias || gemm.accumulate ? 1.0 : 0.0;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_cpu_addmm_out(out.get(), addend.get(), borrow_on_host(gemm.a).get(),
                               borrow_on_host(gemm.b.t()).get(), beta, gemm.alpha));
}

Tensor TorchContext::empty(std::span<const int64_t> sizes, DType dtype) const {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * larger<int64_t>(sizes[axis - 1], 1);
  }
  const bool cuda = device_.is_cuda();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), shim_dtype(dtype),
      cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      cuda ? device_.index() : 0, &handle));
  Tensor tensor(handle);
  if (!cuda) ask_for_huge_pages(tensor.data_ptr(), tensor.numel() * size_of(dtype));
  return tensor;
}

void TorchContext::require_here(const Tensor& tensor, const char* name) const {
  const bool here = device_.is_cuda()
                        ? tensor.is_cuda() && tensor.get_device_index() == device_.index()
                        : tensor.is_cpu();
  require(here, name, " is on another device than the other arguments");
}

}  // namespace ottava::binding
