// What an FP8 operand was cast from, kept until a product takes it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "core/reference.h"

namespace ottava::audit {

/// The rows that stand for an operand. They depend on its shape alone.
Indices sampled_rows(const Values& operand);
Values sample_of(const Context& context, const Values& operand);

/// The sampled rows of one operand in three forms. The last two are empty unless MX folds.
struct Sample {
  Values source;
  Values exact;
  Values folded;
};

/// An operand is recognised by its decoded values, because saved tensors get copied and moved.
class Samples {
 public:
  /// The oldest make room.
  void keep(const Values& decoded_rows, Sample sample);
  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<const Sample> find(const Values& decoded_rows) const;

 private:
  struct Entry {
    size_t key;
    size_t bytes;
    std::shared_ptr<const Sample> sample;
  };

  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace ottava::audit
