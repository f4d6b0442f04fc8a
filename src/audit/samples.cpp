#include "audit/samples.h"

#include <algorithm>
#include <string_view>

namespace ottava::audit {
namespace {

constexpr int64_t kSampleElements = int64_t{1} << 16;
constexpr int64_t kFewestRows = 16;
constexpr int64_t kMostRows = 128;
// For one layer: several passes in flight, or one over a few hundred experts.
constexpr size_t kMostBytes = size_t{32} << 20;
constexpr size_t kMostEntries = 4096;

size_t key_of(const Values& values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data.data()),
                               values.data.size() * sizeof(float));
  return std::hash<std::string_view>{}(bytes) + static_cast<size_t>(values.cols);
}

}  // namespace

Indices sampled_rows(const Values& operand) {
  return spread(operand.rows, std::clamp(kSampleElements / operand.cols, kFewestRows, kMostRows));
}

Values sample_of(const Context& context, const Values& operand) {
  return gather(context, operand, sampled_rows(operand), every(operand.cols));
}

void Samples::keep(const Values& decoded_rows, Sample sample) {
  const size_t bytes = sample.source.data.size() * sizeof(float) * (sample.exact ? 3 : 1);
  const Entry entry{key_of(decoded_rows), bytes, std::make_shared<Sample>(std::move(sample))};
  const std::scoped_lock lock(mutex_);
  while (!entries_.empty() && (bytes_ > kMostBytes || entries_.size() >= kMostEntries)) {
    bytes_ -= entries_.back().bytes;
    entries_.pop_back();
  }
  entries_.push_front(entry);
  bytes_ += bytes;
}

std::shared_ptr<const Sample> Samples::find(const Values& decoded_rows) const {
  const size_t key = key_of(decoded_rows);
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  return found == entries_.end() ? nullptr : found->sample;
}

}  // namespace ottava::audit
