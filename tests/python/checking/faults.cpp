// Loaded by the tests, to put faults into the kernels that the library dispatches to.
#include <limits>

#include "ottava/backend/fused.h"
#include "ottava/backend/jobs.h"
#include "ottava/context.h"

namespace {

using namespace ottava;  // NOLINT(google-build-using-namespace)

enum Fault : int {
  kNone,
  kWrongScale,
  kFlippedCode,
  kWrongProduct,
  kNanProduct,
  kHighAmax,
  kLowAmax,
  kInfiniteProduct,
  kZeroProduct,
  kZeroCast
};

Fault planted = kNone;
int calls_to_spare = 0;

bool strikes(Fault fault) { return planted == fault && calls_to_spare-- == 0; }

void clear(const Matrix& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) {
      if (matrix.dtype == DType::kByte) {
        *matrix.at<uint8_t>(row, col) = 0;
      } else {
        matrix.store(row, col, 0);
      }
    }
  }
}

void spoil(const CastJob& job) {
  const auto& target = job.column_major.out ? job.column_major : job.row_major;
  const Quantized& out = target.out;
  if (!out) return;
  // Without a history a delayed cast is made again, which would mend the fault.
  if (job.scaling.rule == ScaleRule::kDelayed && target.basis && target.basis.load(0, 0) == 0) {
    return;
  }
  if (strikes(kWrongScale)) out.scales.store(0, 0, 2 * out.scales.load(0, 0));
  if (strikes(kFlippedCode)) *out.codes.at<uint8_t>(out.codes.rows - 1, out.codes.cols - 1) ^= 1;
  if (strikes(kZeroCast)) {
    clear(out.codes);
    clear(out.scales);
  }
}

void spoil(const DenseGemmJob& job) {
  const int64_t row = job.out.rows - 2;
  const int64_t col = job.out.cols / 2;
  if (strikes(kWrongProduct)) job.out.store(row, col, job.out.load(row, col) + 100);
  if (strikes(kNanProduct)) job.out.store(row, col, std::numeric_limits<float>::quiet_NaN());
  if (strikes(kInfiniteProduct)) job.out.store(row, col, std::numeric_limits<float>::infinity());
  if (strikes(kZeroProduct)) clear(job.out);
}

void spoil(const fused::NormJob& job) {
  const Matrix& amax = job.output.amax;
  if (!amax) return;
  if (strikes(kHighAmax)) amax.store(0, 0, amax.load(0, 0) * 2);
  if (strikes(kLowAmax)) amax.store(0, 0, amax.load(0, 0) / 2);
}

template <class Job>
bool wrap() {
  static const auto sound =
      reinterpret_cast<Kernel<Job>>(detail::find_kernel(DeviceType::kCpu, Job::kName));
  return register_kernel<Job>(DeviceType::kCpu, [](const Context& context, const Job& job) {
    sound(context, job);
    spoil(job);
  });
}

const bool wrapped = wrap<CastJob>() && wrap<DenseGemmJob>() && wrap<fused::NormJob>();

}  // namespace

// The fault strikes once, after `spared` calls of its kernel.
extern "C" void plant(int fault, int spared) {
  planted = static_cast<Fault>(fault);
  calls_to_spare = spared;
}
