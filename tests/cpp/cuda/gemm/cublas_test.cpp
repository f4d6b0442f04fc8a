// The real cuBLASLt accepts each attribute of a call, and holds what was meant. Needs no GPU.
#include <gtest/gtest.h>

#include "cuda/gemm/cublas.h"

namespace ottava::cuda {
namespace {

// The library refuses a T of another size than the attribute's.
template <class T, class Opaque, class Name>
T read(cublasStatus_t (*get)(Opaque*, Name, void*, size_t, size_t*), const Owned<Opaque>& owner,
       Name name) {
  T value{};
  size_t written = 0;
  EXPECT_EQ(get(owner.get(), name, &value, sizeof(T), &written), CUBLAS_STATUS_SUCCESS) << name;
  return value;
}

template <class T = int32_t>
T read(const Descriptors& call, cublasLtMatmulDescAttributes_t name) {
  return read<T>(cublasLtMatmulDescGetAttribute, call.operation, name);
}

template <class T>
T read(const Owned<cublasLtMatrixLayoutOpaque_t>& layout, cublasLtMatrixLayoutAttribute_t name) {
  return read<T>(cublasLtMatrixLayoutGetAttribute, layout, name);
}

const float kAddresses[3] = {};

Gemm fp8_gemm(ScaleMode a_mode, ScaleMode b_mode) {
  return {.shape = {.a = {Element::kE4M3, 128, 48, 144, 256, true, a_mode},
                    .b = {Element::kE5M2, 128, 32, 128, 16, false, b_mode},
                    .d = {Element::kBF16, 48, 32, 64, 32},
                    .bias_alignment = 16,
                    .fast_accumulation = a_mode == ScaleMode::kScalar},
          .a_scales = &kAddresses[0],
          .b_scales = &kAddresses[1],
          .bias = &kAddresses[2]};
}

TEST(Cublas, DescribesAnFp8Gemm) {
  const Descriptors call(fp8_gemm(ScaleMode::kScalar, ScaleMode::kScalar));
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_TRANSA), CUBLAS_OP_T);
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_TRANSB), CUBLAS_OP_N);
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_POINTER_MODE), CUBLASLT_POINTER_MODE_HOST);
  EXPECT_EQ(read<int8_t>(call, CUBLASLT_MATMUL_DESC_FAST_ACCUM), 1);
  EXPECT_EQ(read<const void*>(call, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), &kAddresses[0]);
  EXPECT_EQ(read<const void*>(call, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER), &kAddresses[1]);
  EXPECT_EQ(read<const void*>(call, CUBLASLT_MATMUL_DESC_BIAS_POINTER), &kAddresses[2]);
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_EPILOGUE), CUBLASLT_EPILOGUE_BIAS);
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE), CUDA_R_16BF);
  EXPECT_EQ(read<int32_t>(call.a, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_8F_E4M3);
  EXPECT_EQ(read<int32_t>(call.b, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_8F_E5M2);
  EXPECT_EQ(read<int64_t>(call.a, CUBLASLT_MATRIX_LAYOUT_ROWS), 128);
  EXPECT_EQ(read<int64_t>(call.a, CUBLASLT_MATRIX_LAYOUT_COLS), 48);
  EXPECT_EQ(read<int64_t>(call.d, CUBLASLT_MATRIX_LAYOUT_LD), 64);
}

#if CUBLAS_VERSION >= 120900
TEST(Cublas, NamesEachScaleMode) {
  if (!knows_scale_modes()) GTEST_SKIP() << "an older cuBLASLt is loaded";
  const Descriptors rows(fp8_gemm(ScaleMode::kOuterVector, ScaleMode::kOuterVector));
  EXPECT_EQ(read(rows, CUBLASLT_MATMUL_DESC_A_SCALE_MODE),
            CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  const Descriptors blocks(fp8_gemm(ScaleMode::kBlock128, ScaleMode::kVector128));
  EXPECT_EQ(read(blocks, CUBLASLT_MATMUL_DESC_A_SCALE_MODE),
            CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
  EXPECT_EQ(read(blocks, CUBLASLT_MATMUL_DESC_B_SCALE_MODE),
            CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
}
#endif

TEST(Cublas, DescribesADenseGemmWithScalarsOnTheDevice) {
  const Descriptors call({.shape = {.a = {Element::kF16, 3, 5, 3, 2},
                                    .b = {Element::kF16, 7, 5, 7, 2, true},
                                    .d = {Element::kF32, 3, 7, 3, 4},
                                    .device_scalars = true}});
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_POINTER_MODE), CUBLASLT_POINTER_MODE_DEVICE);
  EXPECT_EQ(read(call, CUBLASLT_MATMUL_DESC_EPILOGUE), CUBLASLT_EPILOGUE_DEFAULT);
  EXPECT_EQ(read<int32_t>(call.b, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_16F);
  EXPECT_EQ(read<int32_t>(call.d, CUBLASLT_MATRIX_LAYOUT_TYPE), CUDA_R_32F);
}

TEST(Cublas, SearchesOnlyReproducibleAlgorithmsThatFitTheAddresses) {
  const auto search = preference_for(fp8_gemm(ScaleMode::kScalar, ScaleMode::kScalar).shape);
  const auto value = [&](cublasLtMatmulPreferenceAttributes_t name) {
    return read<uint32_t>(cublasLtMatmulPreferenceGetAttribute, search, name);
  };
  EXPECT_EQ(value(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK),
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  EXPECT_EQ(value(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES), 16);
  EXPECT_EQ(value(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES), 32);
}

}  // namespace
}  // namespace ottava::cuda
