// Recipes: how a linear layer quantises its three operands.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ottava/context.h"
#include "ottava/history.h"
#include "ottava/quantized.h"

namespace ottava {

/// Blocks are written (across, along) the axis that a GEMM sums over, so each orientation of a
/// tensor has its own. An operand without a cast stays in high precision.
struct Recipe {
  std::optional<CastSpec> input;
  std::optional<CastSpec> weight;
  std::optional<CastSpec> grad_output;
  HistoryRule history;
  bool high_precision_weight_grad = false;
  bool exact = false;  ///< never fold MX blocks

  [[nodiscard]] const std::optional<CastSpec>& cast_of(Role role) const;
  /// Whether any role has a delayed scale, and whether this one has.
  [[nodiscard]] bool is_delayed() const;
  [[nodiscard]] bool is_delayed(Role role) const;
};

/// Reads `FORMAT/ROWSxCOLS/SCALE`, such as "e4m3/1x32/pow2". -1 is a whole axis. SCALE is amax,
/// pow2, pow2-floor, delayed, given, or a number. HiF8 scales a gradient differently.
CastSpec parse_cast(std::string_view text, bool gradient = false);

/// The same with a weight's Dither, which an optional fourth field describes: `narrow` or `wide`,
/// and where this matrix starts in the whole weight, as in "e4m3/1x32/pow2/wide@0x512".
CastSpec parse_weight_cast(std::string_view text);

/// Reads a recipe's name, or the three casts (`none` for high precision) followed by any of
/// history=N, margin=N, reduce=max|most_recent, high_precision_weight_grad=0|1 and exact=0|1.
/// Refuses a combination that cannot work.
Recipe parse_recipe(std::string_view text);

std::string to_string(const CastSpec& spec);
std::string to_string(const Recipe& recipe);

std::vector<std::string> recipe_names();
std::vector<std::string> format_names();

/// The recipe with MX blocks folded into blocks of 128, for which Hopper has tensor-core modes.
/// A code moves between two power-of-two scales exactly unless it falls under the format's normal
/// range, so casting straight to the wider block gives MX's values, without a second rounding of
/// those few. A recipe that is `exact`, or that folding would not speed up, is returned as it is.
Recipe folded(const Recipe& recipe);

/// The recipe that a layer should run on this device: folded if that reaches its tensor cores.
Recipe resolve(const Context& context, const Recipe& recipe);

/// How many of a layer's three GEMMs this recipe, as it is, runs on FP8 tensor cores.
int native_gemms(const Context& context, const Recipe& recipe);

}  // namespace ottava
