// A Gemm as cuBLASLt's descriptors. Making them needs no GPU.
#pragma once

#include <cublasLt.h>

#include <memory>

#include "cuda/gemm/call.h"

namespace ottava::cuda {

template <class Opaque>
using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

struct Descriptors {
  explicit Descriptors(const Gemm& gemm);

  Owned<cublasLtMatmulDescOpaque_t> operation;
  Owned<cublasLtMatrixLayoutOpaque_t> a;
  Owned<cublasLtMatrixLayoutOpaque_t> b;
  Owned<cublasLtMatrixLayoutOpaque_t> d;  ///< also describes C, which is D
};

/// What cuBLASLt's heuristic may choose from.
Owned<cublasLtMatmulPreferenceOpaque_t> preference_for(const GemmShape& shape);

}  // namespace ottava::cuda
