// The gate, forward and backward. Each tile is measured while it is still in cache.
#include "cpu/common/measure.h"
#include "kernels/fused/activation.h"
#include "ottava/backend/fused.h"

namespace ottava::cpu {
namespace {

using fused::Activation;
using fused::GateJob;

template <class T>
void forward_row(Activation activation, const T* gate, const T* up, T* __restrict hidden,
                 int64_t cols) {
  for (int64_t col = 0; col < cols; ++col) {
    hidden[col] =
        from_float<T>(fused::gate_value(activation, to_float(gate[col]), to_float(up[col])));
  }
}

template <bool kRecompute, class T>
void backward_row(Activation activation, const T* gate, const T* up, T* __restrict hidden,
                  T* __restrict grad_gate, T* __restrict grad_up, int64_t cols) {
  for (int64_t col = 0; col < cols; ++col) {
    const fused::GateGradients result = fused::gate_gradients(
        activation, to_float(gate[col]), to_float(up[col]), to_float(hidden[col]));
    if constexpr (kRecompute) hidden[col] = from_float<T>(result.hidden);
    grad_gate[col] = from_float<T>(result.gate);
    grad_up[col] = from_float<T>(result.up);
  }
}

template <class T>
void gate_tile(const GateJob& job, const Tile& tile) {
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const auto line = [&](const Matrix& matrix) { return matrix.at<T>(row, tile.col); };
    T* hidden = line(job.hidden.values);
    if (!job.grad_gate.values) {
      forward_row(job.activation, line(job.gate), line(job.up), hidden, tile.cols);
    } else if (job.recompute) {
      backward_row<true>(job.activation, line(job.gate), line(job.up), hidden,
                         line(job.grad_gate.values), line(job.grad_up.values), tile.cols);
    } else {
      backward_row<false>(job.activation, line(job.gate), line(job.up), hidden,
                          line(job.grad_gate.values), line(job.grad_up.values), tile.cols);
    }
  }
  for (const fused::Measured* result : {&job.hidden, &job.grad_gate, &job.grad_up}) {
    const Block rows{result->amax.rows == 1 ? Block::kWhole : 1, Block::kWhole};
    for (const AmaxTarget& target :
         {AmaxTarget{result->amax, rows}, AmaxTarget{result->column_amax, {Block::kWhole, 1}}}) {
      if (target.amax) measure<T>(result->values, tile, target);
    }
  }
}

void gate(const Context& context, const GateJob& job) {
  with_float_type(job.gate.dtype, [&]<class T>(T) {
    for_each_tile(context, job.gate.rows, job.gate.cols, {32, kMaxTileCols},
                  [&](Tile tile) { gate_tile<T>(job, tile); });
  });
}

const bool registered = register_kernel(DeviceType::kCpu, &gate);

}  // namespace
}  // namespace ottava::cpu
