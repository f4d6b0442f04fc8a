#include "core/runtime/download.h"
#include "ottava/backend/jobs.h"

namespace ottava {

ScratchMatrix download(const Context& context, const Matrix& matrix) {
  ScratchMatrix copy;
  if (!matrix) return copy;
  const int64_t last =
      (matrix.rows - 1) * matrix.row_stride + (matrix.cols - 1) * matrix.col_stride;
  const int64_t bytes = (last + 1) * size_of(matrix.dtype);
  static_cast<Matrix&>(copy) = matrix;
  copy.buffer = std::shared_ptr<std::byte[]>(new std::byte[bytes]);
  copy.data = copy.buffer.get();
  context.run(DownloadJob{matrix.data, copy.data, bytes});
  return copy;
}

}  // namespace ottava
