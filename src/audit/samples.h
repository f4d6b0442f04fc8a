// What an FP8 operand was cast from, kept until a GEMM takes it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "audit/reference.h"

namespace ottava::audit {

/// The rows that stand for an operand. They depend on its shape alone.
Indices sampled_rows(const Values& operand);
Values sample_of(const Context& context, const Values& operand);

/// The sampled rows of one operand: before the cast, under exact MX blocks, and under folded ones.
/// The last two are empty unless MX folds.
struct Sample {
  Values source;
  Values exact;
  Values folded;
};

/// An operand is recognised by its decoded values, because saved tensors get copied and moved.
class Samples {
 public:
  /// Keeps a sample, and drops the oldest ones if there are too many.
  void keep(const Values& decoded_rows, Sample sample);
  /// Returns null if no sample was kept for these values.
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
