// A grouped layer's forward and backward, one operator each. Its weights are [G, out, in], or
// [G, in, out] if `transposed`. They arrive as the linear operators' W does: one matrix, which
// is [G out, in] or else [out, G in].
#include <torch/csrc/stable/ops.h>

#include <array>

#include "ottava/backend/error.h"
#include "ottava/backend/jobs.h"
#include "ottava/grouped.h"
#include "ottava/observer.h"
#include "results.h"

namespace ottava::binding {
namespace {

using torch::stable::Device;

// aten::_scaled_grouped_mm. Its second operand is B^T: 3-D for ragged rows, else 2-D.
Tensor multiply_in_one_launch(const TorchContext& context, const GroupedGemm& gemm,
                              const Tensor& offsets) {
  const auto [a, b] = prepare_single_launch(context, gemm);
  const auto borrow = [&](const Matrix& memory, const std::vector<int64_t>& sizes,
                          const std::vector<int64_t>& strides) {
    const bool codes = memory.dtype == DType::kByte;
    return torch::stable::from_blob(memory.data, sizes, strides, offsets.device(),
                                    codes ? ScalarType::Float8_e4m3fn : ScalarType::Float);
  };
  const auto flat = [&](const Matrix& scales) {
    return borrow(scales, {scales.rows * scales.cols}, {1});
  };
  const bool stacked = gemm.ragged == Ragged::kRows;
  const Matrix b_t = b.codes.t();
  using torch::stable::detail::from;
  std::array<StableIValue, 9> stack = {
      from(borrow(a.codes, {a.codes.rows, a.codes.cols}, {a.codes.row_stride, 1})),
      from(stacked
               ? borrow(b_t, {gemm.groups, b_t.rows, b_t.cols}, {b.group_stride, 1, b_t.col_stride})
               : borrow(b_t, {b_t.rows, b_t.cols}, {1, b_t.col_stride})),
      from(flat(a.scales)),
      from(stacked ? borrow(b.scales, {b.scales.rows, b.scales.cols}, {b.scales.cols, 1})
                   : flat(b.scales)),
      from(OptionalTensor(offsets)),
      from(std::nullopt),
      from(std::nullopt),
      from(std::optional(ScalarType::BFloat16)),
      from(gemm.options.fast)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::_scaled_grouped_mm", "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// What forward and backward both know of the layer.
class GroupedLayer {
 public:
  GroupedLayer(const TorchContext& context, const Tensor& offsets, bool single_launch,
               int64_t in_features, int64_t out_features, bool transposed)
      : context_(context),
        offsets_(offsets),
        single_launch_(single_launch),
        transposed_(transposed),
        shape_{offsets.numel(), transposed ? in_features : out_features,
               transposed ? out_features : in_features} {
    require(offsets.dim() == 1 && offsets.numel() > 0 && offsets.is_contiguous() &&
                offsets.scalar_type() == ScalarType::Int,
            "offsets must be a contiguous int32 vector with an element for each group");
    require(in_features >= 0 && out_features >= 0 &&
                !__builtin_mul_overflow(shape_[0], shape_[1], &rows_),
            "a layer cannot map ", in_features, " features to ", out_features);
    if (single_launch) {
      context.require_here(offsets, "offsets");
    } else {
      require(offsets.is_cpu(), "offsets must be on the host, unless all groups share a launch");
    }
    int64_t bytes = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(offsets.get(), &bytes));
    require(offsets.data_ptr() != nullptr && bytes / 4 >= offsets.storage_offset() + shape_[0],
            "offsets has no memory behind it");
  }

  [[nodiscard]] std::vector<int64_t> weight_shape() const { return {shape_.begin(), shape_.end()}; }

  // W, or W^T for `backward`. In FP8, `data` already is the one that is asked for.
  [[nodiscard]] Operand weight(const Tensor& data, const OptionalTensor& scales,
                               const Recipe& recipe, bool backward) const {
    const auto view = [&](bool flip) {
      return operand_of(context_, data, scales, flip ? shape_[2] : rows_, flip ? rows_ : shape_[2],
                        recipe.weight, "the stacked weight for this input");
    };
    if (!backward) return view(transposed_);
    return data.scalar_type() == ScalarType::Byte ? view(!transposed_) : view(transposed_).t();
  }

  // Fills `result`, the tensor behind the GEMM's `out`, or replaces it with the library's.
  [[nodiscard]] GemmFunction gemm(Tensor& result, Ragged ragged) const {
    return [this, ragged, &result](const Operand& a, const Operand& b, const Matrix& out,
                                   const GemmOptions& options) {
      const bool swap = transposed_ && ragged == Ragged::kDepth;
      const GroupedGemm job{swap ? b : a, swap ? a : b, out, shape_[0], ragged, options};
      if (!single_launch_) return grouped_matmul(context_, job, ends_in(offsets_));
      if (out.dtype == DType::kBF16 && context_.observer == nullptr) {
        result = Tensor();  // so that the library's result can take its memory
        result = multiply_in_one_launch(context_, job, offsets_);
        return;
      }
      Tensor rounded = multiply_in_one_launch(context_, job, offsets_);
      context_.run(CopyJob{rows_view(context_, rounded, "the GEMM's result"), out});
      if (context_.observer != nullptr) report(job);
    };
  }

  // A single launch's groups cover all the tokens.
  template <class Pass>
  [[nodiscard]] Pass tokens_of(const Recipe& recipe, const Pass& pass) const {
    return single_launch_ ? pass : grouped_tokens(context_, recipe, pass, ends_in(offsets_));
  }

 private:
  static std::span<const int32_t> ends_in(const Tensor& offsets) {
    return {static_cast<const int32_t*>(offsets.data_ptr()), static_cast<size_t>(offsets.numel())};
  }

  // Shows the observer each group of a finished GEMM.
  void report(const GroupedGemm& job) const {
    const Tensor offsets = torch::stable::to(offsets_, Device(torch::stable::DeviceType::CPU));
    for_each_group(context_, job, ends_in(offsets), [&](const auto&... arguments) {
      context_.observer->matmul(context_, {arguments...}, [] {});
    });
  }

  const TorchContext& context_;
  const Tensor& offsets_;
  bool single_launch_;
  bool transposed_;
  std::array<int64_t, 3> shape_;
  int64_t rows_ = 0;
};

// A layer with several weights has kRoleCount rows of state for each. `slot` says which weight's.
Matrix state_of(const TorchContext& context, const OptionalTensor& state, int64_t slot) {
  if (!state) return {};
  const Matrix all = float_view(context, *state, "the scale state");
  require(slot >= 0 && slot < all.rows / kRoleCount, "the scale state has no slot ", slot);
  return all.slice_rows(slot * kRoleCount, kRoleCount);
}

Matrix token_rows(const TorchContext& context, const Tensor& tensor, const char* name) {
  require(tensor.dim() == 2, name, " must have 2 axes, not ", tensor.dim());
  return float_view(context, tensor, name);
}

// Returns the output, X^T as an operand buffer, and the amaxes that backward takes.
std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& input, const Tensor& weight,
                                           const OptionalTensor& weight_scales, bool transposed,
                                           const Tensor& offsets, bool single_launch,
                                           const OptionalTensor& state, int64_t slot,
                                           const std::string& text, int64_t out_features,
                                           ScalarType dtype, bool save_input) {
  const TorchContext context(input);
  const Recipe recipe = parse_recipe(text);
  LinearForward pass{.input = token_rows(context, input, "the input"),
                     .state = state_of(context, state, slot)};
  const int64_t tokens = pass.input.values.rows;
  const int64_t features = pass.input.values.cols;
  const GroupedLayer layer(context, offsets, single_launch, features, out_features, transposed);
  pass.weight = layer.weight(weight, weight_scales, recipe, false);

  Result output = new_result(context, {tokens, out_features}, float_dtype(dtype, "dtype"));
  pass.output = output.view;
  pass.gemm = layer.gemm(output.tensor, Ragged::kRows);
  const Tensor saved = attach_saved_input(context, recipe, save_input, pass);
  const Tensor amax = attach_saved_amax(context, recipe, pass);

  linear_forward(context, recipe, layer.tokens_of(recipe, pass));
  return {output.tensor, saved, amax};
}

// A floating `input` is X itself, and a byte buffer is X^T. Each gradient is computed if its
// dtype is given.
std::tuple<Tensor, Tensor> backward(const Tensor& grad_output, const OptionalTensor& input,
                                    const OptionalTensor& weight,
                                    const OptionalTensor& weight_scales, bool transposed,
                                    const Tensor& offsets, bool single_launch, const Tensor& amax,
                                    const OptionalTensor& state, int64_t slot,
                                    const std::string& text, int64_t in_features,
                                    std::optional<ScalarType> input_dtype,
                                    std::optional<ScalarType> weight_dtype) {
  const TorchContext context(grad_output);
  const Recipe recipe = parse_recipe(text);
  LinearBackward pass{.grad_output = token_rows(context, grad_output, "the output gradient"),
                      .state = state_of(context, state, slot),
                      .saved_amax = floats(context, amax)};
  const int64_t tokens = pass.grad_output.values.rows;
  const GroupedLayer layer(context, offsets, single_launch, in_features,
                           pass.grad_output.values.cols, transposed);
  require(weight || !input_dtype, "the input's gradient needs the weight");
  require(input || !weight_dtype, "the weight's gradient needs the input");
  if (weight) pass.dgrad.operand = layer.weight(*weight, weight_scales, recipe, true);
  if (input && input->scalar_type() == ScalarType::Byte) {
    pass.wgrad.operand =
        operand_of(context, *input, {}, in_features, tokens, recipe.input, "the input");
  } else if (input) {
    pass.wgrad.operand = operand_of(context, *input, {}, tokens, in_features, {}, "the input").t();
  }

  Result dx = new_gradient(context, {tokens, in_features}, input_dtype);
  Result dw = new_gradient(context, layer.weight_shape(), weight_dtype);
  pass.dgrad.out = dx.view;
  pass.wgrad.out = dw.view;
  pass.dgrad.gemm = layer.gemm(dx.tensor, Ragged::kRows);
  pass.wgrad.gemm = layer.gemm(dw.tensor, Ragged::kDepth);
  linear_backward(context, recipe, layer.tokens_of(recipe, pass));
  return {dx.tensor, dw.tensor};
}

// Whether all groups share one launch on `device`, and what their sizes should be multiples of.
std::tuple<bool, int64_t> plan(const std::string& text, Device device, ScalarType dtype,
                               int64_t groups, int64_t in_features, int64_t out_features,
                               bool training) {
  const TorchContext context(device);
  const Recipe recipe = parse_recipe(text);
  // Only bf16 can share a launch. A wrong dtype is left for the forward pass to refuse.
  const DType precision = dtype == ScalarType::BFloat16 ? DType::kBF16 : DType::kF32;
  const GroupPlan found =
      plan_groups(context, recipe, groups, in_features, out_features, precision, training);
  return {found.single_launch, found.alignment};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "grouped_forward(Tensor input, Tensor weight, Tensor? weight_scales, bool transposed, "
      "Tensor offsets, bool single_launch, Tensor? state, int slot, str recipe, "
      "SymInt out_features, ScalarType dtype, bool save_input) -> (Tensor, Tensor, Tensor)");
  library.def(
      "grouped_backward(Tensor grad_output, Tensor? input, Tensor? weight, Tensor? weight_scales, "
      "bool transposed, Tensor offsets, bool single_launch, Tensor amax, Tensor(a!)? state, "
      "int slot, str recipe, SymInt in_features, ScalarType? input_dtype, "
      "ScalarType? weight_dtype) -> (Tensor, Tensor)");
  library.def(
      "plan_groups(str recipe, Device device, ScalarType dtype, int groups, int in_features, "
      "int out_features, bool training) -> (bool, int)");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("grouped_forward", TORCH_BOX(&forward));
  library.impl("grouped_backward", TORCH_BOX(&backward));
  library.impl("plan_groups", TORCH_BOX(&plan));
}

}  // namespace ottava::binding
