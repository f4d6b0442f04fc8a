// One call of cuBLASLt as a plain value, in its terms: all matrices are column-major, and
// D = alpha * op(A) * op(B) + beta * D + bias, with one bias for each row of D.
#pragma once

#include <compare>
#include <cstdint>

#include "ottava/context.h"

namespace ottava::cuda {

enum class Element : uint8_t { kF32, kBF16, kF16, kE4M3, kE5M2 };

enum class ScaleMode : uint8_t { kNone, kScalar, kOuterVector, kVector128, kBlock128 };

struct GemmMatrix {
  Element element = Element::kF32;
  int64_t rows = 0;  ///< as stored, before `transposed` applies
  int64_t cols = 0;
  int64_t leading = 0;
  uint32_t alignment = 0;  ///< of its address, in bytes
  bool transposed = false;
  ScaleMode scale_mode = ScaleMode::kNone;

  auto operator<=>(const GemmMatrix&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// All that the choice of an algorithm depends on.
struct GemmShape {
  GemmMatrix a;
  GemmMatrix b;
  GemmMatrix d;
  uint32_t bias_alignment = 0;  ///< zero without a bias, whose elements are D's
  bool fast_accumulation = false;
  bool device_scalars = false;  ///< whether alpha and beta are in device memory

  auto operator<=>(const GemmShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Gemm {
  GemmShape shape;
  const void* a = nullptr;
  const void* b = nullptr;
  void* d = nullptr;
  const void* a_scales = nullptr;
  const void* b_scales = nullptr;
  const void* bias = nullptr;
  const float* alpha = nullptr;
  const float* beta = nullptr;
};

/// Whether the cuBLASLt in use has scale modes besides kScalar. PyTorch may have loaded an older
/// one than this library was built with.
bool knows_scale_modes();

/// Queues the call on the context's stream.
void run_gemm(const Context& context, const Gemm& gemm);

}  // namespace ottava::cuda
