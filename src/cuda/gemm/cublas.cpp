// The calls of cuBLASLt. Its heuristic and one rule choose each shape's algorithm; nothing is
// timed.
#include "cuda/gemm/cublas.h"

#include <array>
#include <map>
#include <mutex>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

#include "cuda/common/runtime.h"

namespace ottava::cuda {
namespace {

constexpr uint64_t kMaxWorkspaceBytes = uint64_t{32} << 20;  // what NVIDIA recommends for Hopper
constexpr size_t kMaxPlans = 4096;

#define OTTAVA_SCALE_MODES_SINCE 120900

cudaDataType_t type_of(const GemmMatrix& matrix) {
  constexpr std::array kInOrderOfElement = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_8F_E4M3,
                                            CUDA_R_8F_E5M2};
  return kInOrderOfElement.at(static_cast<size_t>(matrix.element));
}

#if CUBLAS_VERSION >= OTTAVA_SCALE_MODES_SINCE
cublasLtMatmulMatrixScale_t scale_mode_of(const GemmMatrix& matrix) {
  if (matrix.scale_mode == ScaleMode::kOuterVector)
    return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return matrix.scale_mode == ScaleMode::kVector128 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                                    : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}
#endif

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt could not ") + action + ": " +
                           cublasLtGetStatusString(status) +
                           ". CUBLASLT_LOG_LEVEL=4 in the environment makes it say why");
}

Owned<cublasLtMatrixLayoutOpaque_t> layout_of(const GemmMatrix& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type_of(matrix), matrix.rows, matrix.cols,
                                   matrix.leading),
        "describe a matrix");
  return {layout, cublasLtMatrixLayoutDestroy};
}

Owned<cublasLtMatmulDescOpaque_t> operation_of(const Gemm& gemm) {
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  Owned<cublasLtMatmulDescOpaque_t> owned(operation, cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof(value)),
          "describe a product");
  };
  const GemmShape& shape = gemm.shape;
  set(CUBLASLT_MATMUL_DESC_TRANSA, shape.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, shape.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (shape.device_scalars) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (shape.a.scale_mode != ScaleMode::kNone) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.a_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.b_scales);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(shape.fast_accumulation));
  }
#if CUBLAS_VERSION >= OTTAVA_SCALE_MODES_SINCE
  if (shape.a.scale_mode > ScaleMode::kScalar) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode_of(shape.a));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode_of(shape.b));
  }
#endif
  if (gemm.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(shape.d));
  }
  return owned;
}

struct Plan {
  cublasLtHandle_t handle;
  cublasLtMatmulHeuristicResult_t choice;
};

// Handles are never destroyed, because CUDA may be gone by the time that static objects are.
struct DevicePlans {
  cublasLtHandle_t handle = nullptr;
  std::map<GemmShape, cublasLtMatmulHeuristicResult_t> choices;
};

using Candidates = std::array<cublasLtMatmulHeuristicResult_t, 8>;

// With fast accumulation under one scale, the heuristic's first choice for a large GEMM has a
// tile that two warp groups share. These smaller ones let them take turns, and are faster.
cublasLtMatmulHeuristicResult_t best_of(std::span<const cublasLtMatmulHeuristicResult_t> candidates,
                                        const GemmShape& shape) {
  const bool applies = shape.fast_accumulation && shape.a.scale_mode == ScaleMode::kScalar &&
                       current_device().capability == 90 &&
                       smaller(shape.d.rows, shape.d.cols) >= 2048;
  for (const auto& candidate : candidates.first(applies ? candidates.size() : 0)) {
    uint32_t tile = 0;
    size_t written = 0;
    check(cublasLtMatmulAlgoConfigGetAttribute(&candidate.algo, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile,
                                               sizeof(tile), &written),
          "describe an algorithm");
    if (tile == CUBLASLT_MATMUL_TILE_128x160 || tile == CUBLASLT_MATMUL_TILE_176x128)
      return candidate;
  }
  return candidates.front();
}

Plan plan_for(const GemmShape& shape, const Descriptors& call) {
  static std::mutex mutex;
  static std::map<int, DevicePlans> by_device;
  const std::lock_guard lock(mutex);
  auto& [handle, choices] = by_device[current_device().index];
  if (handle == nullptr) check(cublasLtCreate(&handle), "start");
  if (const auto found = choices.find(shape); found != choices.end())
    return {handle, found->second};

  Candidates candidates{};
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, call.operation.get(), call.a.get(), call.b.get(), call.d.get(), call.d.get(),
      preference_for(shape).get(), candidates.size(), candidates.data(), &count);
  std::ostringstream action;
  action << "find an algorithm for a product with " << shape.d.cols << " x " << shape.d.rows
         << " results";
  check(status == CUBLAS_STATUS_SUCCESS && count == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status,
        action.str().c_str());
  const auto choice = best_of(std::span(candidates).first(count), shape);
  // The heuristic gives a shape the same answer again, so forgetting changes no result.
  if (choices.size() == kMaxPlans) choices.clear();
  choices.emplace(shape, choice);
  return {handle, choice};
}

}  // namespace

Descriptors::Descriptors(const Gemm& gemm)
    : operation(operation_of(gemm)),
      a(layout_of(gemm.shape.a)),
      b(layout_of(gemm.shape.b)),
      d(layout_of(gemm.shape.d)) {}

Owned<cublasLtMatmulPreferenceOpaque_t> preference_for(const GemmShape& shape) {
  cublasLtMatmulPreference_t preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&preference), "describe a search");
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(preference, cublasLtMatmulPreferenceDestroy);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(value)),
          "describe a search");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
  // If K is split, its parts are kept in fp32 and summed by a second step, in a fixed order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.a.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.b.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.d.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.d.alignment);
  return owned;
}

bool knows_scale_modes() {
  return smaller<size_t>(CUBLAS_VERSION, cublasLtGetVersion()) >= OTTAVA_SCALE_MODES_SINCE;
}

void run_gemm(const Context& context, const Gemm& gemm) {
  const Descriptors call(gemm);
  const auto [handle, choice] = plan_for(gemm.shape, call);
  Buffer workspace;
  if (choice.workspaceSize > 0) {
    workspace = context.allocate(static_cast<int64_t>(choice.workspaceSize));
  }
  check(cublasLtMatmul(handle, call.operation.get(), gemm.alpha, gemm.a, call.a.get(), gemm.b,
                       call.b.get(), gemm.beta, gemm.d, call.d.get(), gemm.d, call.d.get(),
                       &choice.algo, workspace.get(), choice.workspaceSize, stream_of(context)),
        "multiply");
}

}  // namespace ottava::cuda
