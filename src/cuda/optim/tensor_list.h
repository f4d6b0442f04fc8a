// A list of tensors on the device, cut into tiles, so that one launch covers any number of them.
#pragma once

#include <span>
#include <vector>

#include "cuda/common/runtime.h"

namespace ottava::cuda {

/// A copy on the device of whole 8-byte words from the host. It is safe to capture in a CUDA graph.
Buffer upload(const Context& context, std::span<const std::byte> bytes);

template <class Item>
struct TensorList {
  struct Entry {
    Item item;
    int64_t end_tile;  ///< the tiles of this tensor and of all before it
  };

  const Entry* entries;
  int64_t count;
  int64_t tiles;

  /// Calls `body(index, tile, tile within its tensor)` on this worker's equal, consecutive share.
  template <class Body>
  OTTAVA_DEVICE void for_each_tile(int64_t worker, int64_t workers, const Body& body) const {
    int64_t tile = tiles * worker / workers;
    const int64_t end = tiles * (worker + 1) / workers;
    if (tile == end) return;
    int64_t index = 0;
    for (int64_t last = count - 1; index < last;) {
      const int64_t middle = (index + last) / 2;
      if (entries[middle].end_tile > tile) {
        last = middle;
      } else {
        index = middle + 1;
      }
    }
    for (int64_t start = index == 0 ? 0 : entries[index - 1].end_tile; tile < end; ++index) {
      const int64_t stop = entries[index].end_tile;
      for (; tile < smaller(stop, end); ++tile) body(index, tile, tile - start);
      start = stop;
    }
  }
};

/// Builds a TensorList on the host, and owns its memory on the device.
template <class Item>
class TensorListBuilder {
 public:
  void add(const Item& item, int64_t tiles) {
    tiles_ += tiles;
    entries_.push_back({item, tiles_});
  }

  [[nodiscard]] bool empty() const { return entries_.empty(); }

  TensorList<Item> finish(const Context& context) {
    buffer_ = upload(context, std::as_bytes(std::span(entries_)));
    return {static_cast<const Entry*>(buffer_.get()), std::ssize(entries_), tiles_};
  }

 private:
  using Entry = typename TensorList<Item>::Entry;

  std::vector<Entry> entries_;
  int64_t tiles_ = 0;
  Buffer buffer_;
};

}  // namespace ottava::cuda
