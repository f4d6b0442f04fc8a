// Kernels index with 64 bits. Rows that lie far apart in untouched memory stand in for a huge
// tensor.
#include <sys/mman.h>

#include "harness/testing.h"
#include "ottava/backend/jobs.h"
#include "ottava/cast.h"
#include "ottava/recipe.h"

namespace ottava::harness {
namespace {

constexpr int64_t kSide = 136;

// Its last rows start beyond element 2^32.
ScratchMatrix far_rows(DType dtype) {
  constexpr int64_t kStride = int64_t{1} << 25;
  const size_t bytes = kSide * kStride * size_of(dtype);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, bytes, MADV_NOHUGEPAGE);
  ScratchMatrix matrix;
  static_cast<Matrix&>(matrix) = {data, dtype, kSide, kSide, kStride, 1};
  matrix.buffer = {data, [bytes](void* address) { munmap(address, bytes); }};
  return matrix;
}

// Copies, measures, casts, transposes and decodes.
ScratchMatrix round_trip(DeviceType device, const CastSpec& spec) {
  const TestContext context(device);
  const ScratchMatrix input = far_rows(DType::kBF16);
  context.run(CopyJob{random_matrix(context, DType::kBF16, kSide, kSide, 1), input});
  const ScratchMatrix codes_t = far_rows(DType::kByte);
  const ScratchMatrix scales_t(context, DType::kF32, Block::count(spec.block.rows, kSide),
                               Block::count(spec.block.cols, kSide));
  const Quantized out_t{codes_t, scales_t, spec.format, spec.block};
  cast(context, input, spec, {}, out_t);
  const ScratchMatrix codes = far_rows(DType::kByte);
  context.run(CopyJob{codes_t.t(), codes});
  ScratchMatrix decoded = far_rows(DType::kF16);
  dequantize(context, {codes, scales_t.t(), spec.format, spec.block.t()}, decoded);
  return decoded;
}

TEST(CudaIndexing, ReachesPastFourBillionElements) {
  for (const char* text : {"e4m3/1x-1/amax", "e5m2/3x5/amax"}) {
    const CastSpec spec = parse_cast(text);
    EXPECT_TRUE(same_bits(round_trip(DeviceType::kCuda, spec), round_trip(DeviceType::kCpu, spec)));
  }
}

}  // namespace
}  // namespace ottava::harness
