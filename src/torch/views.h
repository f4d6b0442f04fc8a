// Tensors as the core's views. Whatever does not fit is refused, by the argument's name.
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "context.h"
#include "ottava/matmul.h"
#include "unboxing.h"

namespace ottava::binding {

using OptionalTensor = std::optional<Tensor>;

/// The data of a dense tensor on this device. A wrapper subclass, a zero tensor or a tensor whose
/// storage was freed has less memory than it claims, and is refused.
void* checked_data(const TorchContext& context, const Tensor& tensor, const char* name);

/// fp32, bf16 or fp16.
DType float_dtype(ScalarType type, const char* name);

/// A 2-D tensor with its strides; one with fewer axes is a single row. Any dtype of the core's.
Matrix matrix_view(const TorchContext& context, const Tensor& tensor, const char* name);

/// The same, of fp32, bf16 or fp16.
Matrix float_view(const TorchContext& context, const Tensor& tensor, const char* name);

/// A floating tensor with its leading axes merged into rows. If its strides do not allow that,
/// `tensor` is replaced by a contiguous copy, so it must outlive the view.
Matrix rows_view(const TorchContext& context, Tensor& tensor, const char* name);

/// The data of a contiguous tensor of exactly this dtype and number of elements.
void* flat_data(const TorchContext& context, const Tensor& tensor, DType dtype, int64_t count,
                const char* name);

/// A contiguous fp32, bf16 or fp16 tensor of `count` elements, as one row.
Matrix flat_float_view(const TorchContext& context, const Tensor& tensor, int64_t count,
                       const char* name);

/// The data of a contiguous tensor of `type` that takes exactly `bytes`.
void* sized_data(const TorchContext& context, const Tensor& tensor, ScalarType type, size_t bytes,
                 const char* name);

/// One T, held in a tensor of `type`, which need not be a dtype of the core's.
template <class T>
T* typed_data(const TorchContext& context, const Tensor& tensor, ScalarType type,
              const char* name) {
  return static_cast<T*>(sized_data(context, tensor, type, sizeof(T), name));
}

/// Codes (2-D uint8) and their scales (2-D fp32 or E8M0), with any strides.
Quantized quantized_view(const TorchContext& context, const Tensor& codes, const Tensor& scales,
                         const CastSpec& spec, const char* name);

/// A 1-D uint8 tensor that holds a rows x cols matrix in the operand layout.
Quantized buffer_view(const TorchContext& context, const Tensor& buffer, int64_t rows, int64_t cols,
                      const CastSpec& spec, const char* name);

/// A rows x cols operand given in any of three ways: a floating matrix, codes with `scales`, or
/// a buffer in the operand layout. A buffer may come with an int32 token as `scales`, which is not
/// read: in compiled code it orders this operator after the one that filled the buffer.
Operand operand_of(const TorchContext& context, const Tensor& data, const OptionalTensor& scales,
                   int64_t rows, int64_t cols, const std::optional<CastSpec>& spec,
                   const char* name);

/// The transpose of a rows x cols operand. A floating `data` is the operand itself, and must
/// outlive the view as for rows_view; in FP8 it is the transpose already.
Operand transposed_operand(const TorchContext& context, Tensor& data, const OptionalTensor& scales,
                           int64_t rows, int64_t cols, const std::optional<CastSpec>& spec,
                           const char* name);

/// float_view, or an absent matrix.
Matrix optional_view(const TorchContext& context, const OptionalTensor& tensor, const char* name);

/// The amaxes that a layer's forward pass leaves for its backward pass.
std::span<float> floats(const TorchContext& context, const Tensor& amax);

/// The shape of `tensor` with another last size.
std::vector<int64_t> with_last_size(const Tensor& tensor, int64_t size);

}  // namespace ottava::binding
