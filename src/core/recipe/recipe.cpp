// The named recipes, and recipes to and from text.
#include "ottava/recipe.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "ottava/backend/error.h"

namespace ottava {
namespace {

using Row = std::pair<std::string_view, std::string_view>;

// clang-format off
constexpr std::array kRecipes = {
    //                  input                weight             output gradient
    Row{"tensorwise",  "e4m3/-1x-1/amax     e4m3/-1x-1/amax    e5m2/-1x-1/amax"},
    Row{"delayed",     "e4m3/-1x-1/delayed  e4m3/-1x-1/amax    e5m2/-1x-1/delayed"},
    Row{"rowwise",     "e4m3/1x-1/pow2      e4m3/1x-1/pow2     e4m3/1x-1/pow2"},
    Row{"blockwise",   "e4m3/1x128/pow2     e4m3/128x128/pow2  e4m3/1x128/pow2"},
    Row{"mxfp8",       "e4m3/1x32/pow2      e4m3/1x32/pow2     e4m3/1x32/pow2"},
    Row{"mxfp8-32x32", "e4m3/1x32/pow2      e4m3/32x32/pow2    e4m3/1x32/pow2"},
    Row{"hif8",        "hif8/-1x-1/amax     hif8/-1x-1/amax    hif8/-1x-1/amax"},
};
// clang-format on

// In the order of ScaleRule.
constexpr std::array<std::string_view, 5> kRuleNames = {"amax", "pow2", "pow2-floor", "delayed",
                                                        "given"};

constexpr int32_t kLongestHistory = 4096;
constexpr int32_t kLargestMargin = 32;
constexpr int64_t kLargestBlockSide = int64_t{1} << 40;

// Removes and returns the text before the next separator.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.find_first_not_of(separator, field.size()), text.size()));
  return field;
}

template <class T>
std::optional<T> to_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

int32_t integer_within(std::string_view text, int32_t low, int32_t high, std::string_view name) {
  const std::optional<int32_t> value = to_number<int32_t>(text);
  require(value && *value >= low && *value <= high, name, " must be an integer from ", low, " to ",
          high, ", not ", text);
  return value.value_or(low);
}

const char* name_of(Format format) {
  return with_format(format, []<class F>(F) { return F::kName; });
}

Format parse_format(std::string_view text) {
  for (const Format format : kFormats) {
    if (text == name_of(format)) return format;
  }
  std::string names;
  for (const Format format : kFormats) names += std::string(" ") + name_of(format);
  refuse("unknown format '", text, "'; choose from:", names);
}

int64_t parse_block_side(std::string_view text) {
  const int64_t side = to_number<int64_t>(text).value_or(0);
  require(side == Block::kWhole || (side > 0 && side <= kLargestBlockSide),
          "a block's sides must be positive integers, or -1 for a whole axis, not ", text);
  return side;
}

Scaling parse_scaling(std::string_view text, float target) {
  const auto* rule = std::ranges::find(kRuleNames, text);
  if (rule != kRuleNames.end()) return {static_cast<ScaleRule>(rule - kRuleNames.begin()), target};
  const std::optional<double> number = to_number<double>(text);
  require(number.has_value(), "unknown scale '", text,
          "'; choose amax, pow2, pow2-floor, delayed or a number");
  // Rounded before it is checked, so that the text of a scale at a limit reads back.
  const auto scale = static_cast<float>(number.value_or(0.0));
  require(scale >= float_of(power_of_two_bits(-kScaleExponentLimit)) &&
              scale <= float_of(power_of_two_bits(kScaleExponentLimit)),
          "a scale must be positive, from 2^-126 to 2^126, not ", text);
  return {ScaleRule::kStatic, scale};
}

Dither parse_dither(std::string_view text) {
  Dither dither{Dither::kNarrow};
  if (text.empty()) return dither;
  const std::string_view width = take(text, '@');
  require(width == "narrow" || width == "wide", "a dither is narrow or wide, not ", width);
  if (width == "wide") dither.narrowing = Dither::kWide;
  const int32_t row = integer_within(take(text, 'x'), 0, INT32_MAX, "a weight's first row");
  return dither.from(row, integer_within(text, 0, INT32_MAX, "a weight's first column"));
}

std::optional<CastSpec> parse_operand(std::string_view text, Role role) {
  if (text == "none") return std::nullopt;
  const CastSpec spec =
      role == kWeight ? parse_weight_cast(text) : parse_cast(text, role == kGradOutput);
  require(spec.scaling.rule != ScaleRule::kGiven, "a recipe cannot be given scales by its caller");
  require(spec.block.is_whole() || spec.scaling.rule != ScaleRule::kStatic,
          "a static scale covers the whole tensor, so it takes no block");
  return spec;
}

void parse_option(std::string_view value, Recipe& recipe) {
  const std::string_view key = take(value, '=');
  if (key == "history") {
    recipe.history.length = integer_within(value, 1, kLongestHistory, key);
  } else if (key == "margin") {
    recipe.history.margin = integer_within(value, 0, kLargestMargin, key);
  } else if (key == "reduce") {
    require(value == "max" || value == "most_recent", "reduce must be max or most_recent, not ",
            value);
    recipe.history.reducer = value == "max" ? Reducer::kMax : Reducer::kMostRecent;
  } else if (key == "high_precision_weight_grad") {
    recipe.high_precision_weight_grad = integer_within(value, 0, 1, key) == 1;
  } else {
    require(key == "exact", "unknown recipe option '", key, "'");
    recipe.exact = integer_within(value, 0, 1, key) == 1;
  }
}

template <class Predicate>
bool any_cast(const Recipe& recipe, const Predicate& holds) {
  return (recipe.input && holds(*recipe.input)) || (recipe.weight && holds(*recipe.weight)) ||
         (recipe.grad_output && holds(*recipe.grad_output));
}

void validate(const Recipe& recipe) {
  // With the option too, it is what an excluded layer runs if it has no other implementation.
  require(recipe.input || recipe.weight || recipe.grad_output || recipe.high_precision_weight_grad,
          "a recipe needs at least one operand in FP8; exclude the layer instead");
  require(recipe.is_delayed() || recipe.history == HistoryRule{},
          "history, reduce and margin need an operand with a delayed scale");
  const auto is_mx = [](const CastSpec& spec) { return spec.scale_dtype() == DType::kE8M0; };
  require(!recipe.exact || any_cast(recipe, is_mx), "exact needs an operand with MX blocks");
}

}  // namespace

const std::optional<CastSpec>& Recipe::cast_of(Role role) const {
  if (role == kInput) return input;
  return role == kWeight ? weight : grad_output;
}

bool Recipe::is_delayed(Role role) const {
  const std::optional<CastSpec>& spec = cast_of(role);
  return spec && spec->scaling.rule == ScaleRule::kDelayed;
}

bool Recipe::is_delayed() const {
  return is_delayed(kInput) || is_delayed(kWeight) || is_delayed(kGradOutput);
}

CastSpec parse_cast(std::string_view text, bool gradient) {
  CastSpec spec;
  spec.format = parse_format(take(text, '/'));
  std::string_view block = take(text, '/');
  spec.block.rows = parse_block_side(take(block, 'x'));
  spec.block.cols = parse_block_side(block);
  spec.scaling = parse_scaling(text, with_format(spec.format, [&]<class F>(F) {
                                 return gradient ? F::kGradientTarget : F::kValueTarget;
                               }));
  require(spec.block.is_whole() || spec.scaling.rule != ScaleRule::kDelayed,
          "a delayed scale covers the whole tensor, so it takes no block");
  return spec;
}

CastSpec parse_weight_cast(std::string_view text) {
  const bool has_dither = std::ranges::count(text, '/') > 2;
  const size_t end = has_dither ? text.rfind('/') : text.size();
  CastSpec spec = parse_cast(text.substr(0, end));
  spec.dither = parse_dither(has_dither ? text.substr(end + 1) : "");
  return spec;
}

Recipe parse_recipe(std::string_view text) {
  const auto* row = std::ranges::find(kRecipes, text, &Row::first);
  if (row != kRecipes.end()) {
    text = row->second;
  } else if (text.find(' ') == std::string_view::npos) {
    std::string names;
    for (const Row& known : kRecipes) names.append(" ").append(known.first);
    refuse("unknown recipe '", text, "'; choose from:", names);
  }
  Recipe recipe;
  recipe.input = parse_operand(take(text, ' '), kInput);
  recipe.weight = parse_operand(take(text, ' '), kWeight);
  recipe.grad_output = parse_operand(take(text, ' '), kGradOutput);
  while (!text.empty()) parse_option(take(text, ' '), recipe);
  validate(recipe);
  return recipe;
}

std::string to_string(const CastSpec& spec) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(9);  // enough to give any float back
  text << name_of(spec.format) << '/' << spec.block.rows << 'x' << spec.block.cols << '/';
  if (spec.scaling.rule == ScaleRule::kStatic) {
    text << spec.scaling.target;
  } else {
    text << kRuleNames[static_cast<size_t>(spec.scaling.rule)];
  }
  const auto [narrowing, row, col] = spec.dither;
  if (narrowing == Dither::kWide || row != 0 || col != 0) {
    text << (narrowing == Dither::kWide ? "/wide@" : "/narrow@") << row << 'x' << col;
  }
  return text.str();
}

std::string to_string(const Recipe& recipe) {
  const auto operand = [](const auto& spec) { return spec ? to_string(*spec) : "none"; };
  std::string text =
      operand(recipe.input) + " " + operand(recipe.weight) + " " + operand(recipe.grad_output);
  if (recipe.history != HistoryRule{}) {
    text += " history=" + std::to_string(recipe.history.length);
    text += " margin=" + std::to_string(recipe.history.margin);
    text += recipe.history.reducer == Reducer::kMax ? " reduce=max" : " reduce=most_recent";
  }
  if (recipe.high_precision_weight_grad) text += " high_precision_weight_grad=1";
  if (recipe.exact) text += " exact=1";
  return text;
}

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  names.reserve(kFormats.size());
  for (const Format format : kFormats) names.emplace_back(name_of(format));
  return names;
}

std::vector<std::string> recipe_names() {
  std::vector<std::string> names;
  names.reserve(kRecipes.size());
  for (const Row& row : kRecipes) names.emplace_back(row.first);
  return names;
}

}  // namespace ottava
