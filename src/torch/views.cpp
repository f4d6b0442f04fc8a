#include "views.h"

#include <torch/csrc/stable/ops.h>

#include "ottava/backend/error.h"

namespace ottava::binding {
namespace {

DType any_dtype(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Byte) return DType::kByte;
  return type == ScalarType::Float8_e8m0fnu ? DType::kE8M0 : float_dtype(type, name);
}

void require_shape(const Matrix& matrix, int64_t rows, int64_t cols, const char* name,
                   const char* part) {
  require(matrix.rows == rows && matrix.cols == cols, name, part, " must have shape (", rows, ", ",
          cols, "), not (", matrix.rows, ", ", matrix.cols, ")");
}

void require_dense(const TorchContext& context, const Tensor& tensor, const char* name) {
  context.require_here(tensor, name);
  require(tensor.layout() == torch::headeronly::Layout::Strided, name, " must be dense");
}

// The data of a tensor that ends `span` elements after it begins.
void* backed_data(const Tensor& tensor, int64_t span, int64_t element_size, const char* name) {
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  void* data = tensor.data_ptr();
  require(data != nullptr && (tensor.storage_offset() + span) * element_size <= bytes, name,
          " has no memory behind it");
  return data;
}

// An optimizer step comes here five times for each parameter, so nothing is asked twice.
void* contiguous_data(const TorchContext& context, const Tensor& tensor, int64_t count,
                      int64_t element_size, const char* name) {
  require_dense(context, tensor, name);
  const int64_t found = tensor.numel();
  require(found == count, name, " must have ", count, " elements, not ", found);
  require(tensor.is_contiguous(), name, " must be contiguous");
  return count == 0 ? nullptr : backed_data(tensor, count, element_size, name);
}

}  // namespace

void* checked_data(const TorchContext& context, const Tensor& tensor, const char* name) {
  require_dense(context, tensor, name);
  if (tensor.numel() == 0) return nullptr;
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) span += (sizes[axis] - 1) * strides[axis];
  return backed_data(tensor, span, static_cast<int64_t>(tensor.element_size()), name);
}

DType float_dtype(ScalarType type, const char* name) {
  if (type == ScalarType::BFloat16) return DType::kBF16;
  if (type == ScalarType::Half) return DType::kF16;
  if (type == ScalarType::Float) return DType::kF32;
  refuse(name, " must be float32, bfloat16 or float16, not ", torch::headeronly::toString(type));
}

Matrix matrix_view(const TorchContext& context, const Tensor& tensor, const char* name) {
  void* data = checked_data(context, tensor, name);
  const DType dtype = any_dtype(tensor, name);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  require(sizes.size() <= 2, name, " must have at most 2 axes, not ", sizes.size());
  if (sizes.empty()) return Matrix::dense(data, dtype, 1, 1);
  if (sizes.size() == 1) return {data, dtype, 1, sizes[0], sizes[0] * strides[0], strides[0]};
  return {data, dtype, sizes[0], sizes[1], strides[0], strides[1]};
}

Matrix float_view(const TorchContext& context, const Tensor& tensor, const char* name) {
  float_dtype(tensor.scalar_type(), name);
  return matrix_view(context, tensor, name);
}

Matrix rows_view(const TorchContext& context, Tensor& tensor, const char* name) {
  if (tensor.dim() <= 2) return float_view(context, tensor, name);
  const DType dtype = float_dtype(tensor.scalar_type(), name);
  void* data = checked_data(context, tensor, name);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  Matrix view{data, dtype, 1, sizes.back(), sizes.back(), strides.back()};
  for (size_t axis = sizes.size() - 1; axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (view.rows == 1) view.row_stride = strides[axis];
    if (data != nullptr && strides[axis] != view.rows * view.row_stride) {
      tensor = torch::stable::contiguous(tensor);
      return rows_view(context, tensor, name);
    }
    view.rows *= sizes[axis];
  }
  return view;
}

void* flat_data(const TorchContext& context, const Tensor& tensor, DType dtype, int64_t count,
                const char* name) {
  require(any_dtype(tensor, name) == dtype, name, " has the wrong dtype");
  return contiguous_data(context, tensor, count, size_of(dtype), name);
}

Matrix flat_float_view(const TorchContext& context, const Tensor& tensor, int64_t count,
                       const char* name) {
  const DType dtype = float_dtype(tensor.scalar_type(), name);
  return Matrix::dense(contiguous_data(context, tensor, count, size_of(dtype), name), dtype, 1,
                       count);
}

void* sized_data(const TorchContext& context, const Tensor& tensor, ScalarType type, size_t bytes,
                 const char* name) {
  require(tensor.scalar_type() == type, name, " must have dtype ",
          torch::headeronly::toString(type));
  const auto size = static_cast<int64_t>(tensor.element_size());
  return contiguous_data(context, tensor, static_cast<int64_t>(bytes) / size, size, name);
}

Quantized quantized_view(const TorchContext& context, const Tensor& codes, const Tensor& scales,
                         const CastSpec& spec, const char* name) {
  Quantized view{.codes = matrix_view(context, codes, name),
                 .scales = matrix_view(context, scales, name),
                 .format = spec.format,
                 .block = spec.block};
  require(view.codes.dtype == DType::kByte, name, "'s codes must be uint8");
  require(view.scales.dtype == DType::kF32 || view.scales.dtype == DType::kE8M0, name,
          "'s scales must be float32 or float8_e8m0fnu");
  require_shape(view.scales, Block::count(spec.block.rows, view.codes.rows),
                Block::count(spec.block.cols, view.codes.cols), name, "'s scales");
  view.power_of_two_scales =
      spec.scaling.gives_powers_of_two() || view.scales.dtype == DType::kE8M0;
  return view;
}

Quantized buffer_view(const TorchContext& context, const Tensor& buffer, int64_t rows, int64_t cols,
                      const CastSpec& spec, const char* name) {
  int64_t count = 0;
  constexpr int64_t kLimit = int64_t{1} << 56;  // keeps the layout's arithmetic in range
  require(rows >= 0 && cols >= 0 && larger(rows, cols) < kLimit &&
              !__builtin_mul_overflow(rows, cols, &count) && count < kLimit,
          name, " cannot have shape (", rows, ", ", cols, ")");
  void* data = flat_data(context, buffer, DType::kByte, operand_bytes(rows, cols, spec), name);
  require(reinterpret_cast<uintptr_t>(data) % kPadding == 0, name, " must be 16-byte aligned");
  return operand_view(data, rows, cols, spec);
}

Operand operand_of(const TorchContext& context, const Tensor& data, const OptionalTensor& scales,
                   int64_t rows, int64_t cols, const std::optional<CastSpec>& spec,
                   const char* name) {
  if (!scales && data.scalar_type() != ScalarType::Byte) {
    const Matrix view = float_view(context, data, name);
    require_shape(view, rows, cols, name, "");
    return view;
  }
  require(spec.has_value(), name, " is in FP8, but the recipe keeps it in high precision");
  if (!scales || scales->scalar_type() == ScalarType::Int) {
    return buffer_view(context, data, rows, cols, *spec, name);
  }
  const Quantized view = quantized_view(context, data, *scales, *spec, name);
  require_shape(view.codes, rows, cols, name, "");
  return view;
}

Operand transposed_operand(const TorchContext& context, Tensor& data, const OptionalTensor& scales,
                           int64_t rows, int64_t cols, const std::optional<CastSpec>& spec,
                           const char* name) {
  if (data.scalar_type() == ScalarType::Byte) {
    // Hooks that offload saved tensors may hand them back anywhere in an arena.
    const auto address = reinterpret_cast<uintptr_t>(checked_data(context, data, name));
    if (!scales && address % kPadding != 0) data = torch::stable::clone(data);
    return operand_of(context, data, scales, cols, rows, spec, name);
  }
  const Matrix view = rows_view(context, data, name);
  require(view.rows == rows && view.cols == cols, name, " does not fit this gradient");
  return view.t();
}

Matrix optional_view(const TorchContext& context, const OptionalTensor& tensor, const char* name) {
  return tensor ? float_view(context, *tensor, name) : Matrix{};
}

std::span<float> floats(const TorchContext& context, const Tensor& amax) {
  void* data = flat_data(context, amax, DType::kF32, amax.numel(), "the amax");
  return {static_cast<float*>(data), static_cast<size_t>(amax.numel())};
}

std::vector<int64_t> with_last_size(const Tensor& tensor, int64_t size) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.back() = size;
  return shape;
}

}  // namespace ottava::binding
