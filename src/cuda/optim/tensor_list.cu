// Uploads travel as kernel arguments. A CUDA graph keeps its own copy of those, whereas it would
// replay a memcpy from host memory that is long gone.
#include <cstring>

#include "cuda/common/warp.h"
#include "cuda/optim/tensor_list.h"

namespace ottava::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kShortWords = 64;   // a launch costs the host more as its arguments grow
constexpr size_t kLongWords = 4090;  // all arguments together may take 32,764 bytes

template <size_t Words>
struct Parcel {
  uint64_t words[Words];
};

template <size_t Words>
__global__ void __launch_bounds__(kThreads)
    deliver_kernel(const __grid_constant__ Parcel<Words> parcel, uint64_t* to, int64_t count) {
  if (grid_thread() < count) to[grid_thread()] = parcel.words[grid_thread()];
}

template <size_t Words>
void deliver(const Context& context, std::span<const std::byte> bytes, uint64_t* to) {
  Parcel<Words> parcel;
  std::memcpy(parcel.words, bytes.data(), bytes.size());
  const int64_t count = std::ssize(bytes) / 8;
  launch(context, deliver_kernel<Words>, ceil_div(count, kThreads), kThreads, parcel, to, count);
}

}  // namespace

Buffer upload(const Context& context, std::span<const std::byte> bytes) {
  Buffer buffer = context.allocate(std::ssize(bytes));
  for (size_t sent = 0; sent < bytes.size(); sent += 8 * kLongWords) {
    const auto part = bytes.subspan(sent, smaller(bytes.size() - sent, 8 * kLongWords));
    uint64_t* to = static_cast<uint64_t*>(buffer.get()) + sent / 8;
    if (part.size() <= 8 * kShortWords) {
      deliver<kShortWords>(context, part, to);
    } else {
      deliver<kLongWords>(context, part, to);
    }
  }
  return buffer;
}

}  // namespace ottava::cuda
