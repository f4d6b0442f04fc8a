#include "audit/cost.h"

#include <numeric>

namespace ottava::audit {
namespace {

struct Range {
  int64_t first;
  int64_t count;
};

struct Window {
  Range rows;
  Range cols;
};

// The GEMM of a window of each operand fills `out` from this row on.
struct Part {
  Window a;
  Window b;
  int64_t out_row = 0;
};

Window whole(const Values& values) { return {{0, values.rows}, {0, values.cols}}; }

// An operand's sampled rows, with every member of their Sample. One that is not known repeats the
// operand itself.
struct Recalled {
  Indices rows;
  Sample sample;
  bool has_source = true;
  bool folds = false;
};

Recalled recall(const Context& context, const Samples& samples, bool is_fp8, const Values& values) {
  const Indices rows = sampled_rows(values);
  const Values own = sample_of(context, values);
  const auto kept = is_fp8 ? samples.find(own) : nullptr;
  if (!kept) return {rows, {own, own, own}, !is_fp8};
  if (!kept->exact) return {rows, {kept->source, own, own}};
  return {rows, *kept, true, true};
}

// What lies in a window, with its rows counted from the window's first.
Recalled within(const Context& context, const Recalled& operand, Window window) {
  Recalled result;
  Indices picked;
  for (int64_t i = 0; i < std::ssize(operand.rows); ++i) {
    const int64_t row = operand.rows[i] - window.rows.first;
    if (row < 0 || row >= window.rows.count) continue;
    picked.push_back(i);
    result.rows.push_back(row);
  }
  Indices cols(window.cols.count);
  std::iota(cols.begin(), cols.end(), window.cols.first);
  for (const auto variant : {&Sample::source, &Sample::exact, &Sample::folded}) {
    result.sample.*variant = gather(context, operand.sample.*variant, picked, cols);
  }
  return result;
}

Cost measure_parts(const Context& context, const Recalled& whole_a, const Recalled& whole_b,
                   const Terms& terms, const Values& out, std::span<const Part> parts) {
  Cost cost{.is_partial = !whole_a.has_source || !whole_b.has_source};
  for (const Part& part : parts) {
    const Recalled left = within(context, whole_a, part.a);
    const Sample& a = left.sample;
    const Recalled b = within(context, whole_b, part.b);
    if (!a.source || !b.sample.source) continue;
    if (whole_a.folds || whole_b.folds) {
      const Indices all = every(a.exact.rows);
      cost.folding += energy_of(reference_gemm(context, {a.folded, b.sample.folded}, all),
                                reference_gemm(context, {a.exact, b.sample.exact}, all));
    }
    Indices rows = left.rows;
    for (int64_t& row : rows) row += part.out_row;
    const Terms sources{a.source, b.sample.source, gather(context, terms.bias, {0}, b.rows),
                        gather(context, terms.addend, rows, b.rows)};
    const Deviation found = measure_gemm(context, sources, gather(context, out, rows, b.rows));
    cost.deviation.energy += found.energy;
    cost.deviation.largest = larger(cost.deviation.largest, found.largest);
  }
  return cost;
}

}  // namespace

Cost measure_cost(const Context& context, const Samples& samples, const GemmCall& call,
                  const Terms& terms, const Values& out) {
  const Part part{whole(terms.a), whole(terms.b)};
  return measure_parts(context, recall(context, samples, call.a.is_fp8, terms.a),
                       recall(context, samples, call.b.is_fp8, terms.b), terms, out, {&part, 1});
}

Cost measure_cost(const Context& context, const Samples& samples, const GroupedGemm& gemm,
                  std::span<const int32_t> ends, const Terms& terms, const Values& out) {
  std::vector<Part> parts;
  int64_t first = 0;
  for (int64_t group = 0; group < gemm.groups; first = ends[group++]) {
    const Range tokens{first, ends[group] - first};
    Part& part = parts.emplace_back(Part{whole(terms.a), whole(terms.b), first});
    if (gemm.ragged == Ragged::kDepth) {
      part.a.cols = part.b.cols = tokens;
      part.out_row = group * terms.a.rows;
      continue;
    }
    part.a.rows = tokens;
    if (terms.b.cols == terms.a.cols) {
      part.b.rows = {group * out.cols, out.cols};
    } else {
      part.b.cols = {group * terms.a.cols, terms.a.cols};
    }
  }
  return measure_parts(context, recall(context, samples, gemm.a.is_fp8, terms.a),
                       recall(context, samples, gemm.b.is_fp8, terms.b), terms, out, parts);
}

}  // namespace ottava::audit
