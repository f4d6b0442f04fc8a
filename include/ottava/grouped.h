// GEMMs for a mixture of experts: runs of tokens, each with a weight of its own.
//
// A grouped layer is a linear layer (linear.h) with these GEMMs in place of `matmul`. Tokens
// are sorted by group and the weights are stacked into one matrix, so each operand takes one cast
// however many groups there are, and a scale may cover parts of several.
#pragma once

#include <span>

#include "ottava/cast.h"
#include "ottava/linear.h"

namespace ottava {

/// The axis that holds the tokens.
enum class Ragged : uint8_t {
  /// out[T, N]: group g's rows of a[T, K] times the transpose of B_g[N, K]. `b` holds the B_g one
  /// above the other, [G N, K], or side by side, [N, G K].
  kRows,
  /// out[G M, N]: its g-th M rows are a[M, T] * b[N, T]^T over group g's columns of both.
  kDepth,
};

struct GroupedGemm {
  Operand a;
  Operand b;
  Matrix out;  ///< row-major
  int64_t groups = 1;
  Ragged ragged = Ragged::kRows;
  GemmOptions options;  ///< with no bias and no accumulation
};

/// One `matmul` for each group. Group g ends before token `ends[g]`, which is on the host. Tokens
/// after the last group belong to none, and their rows of `out` are zero. An operand whose group
/// starts inside a block of its scales is decoded: see GroupPlan::alignment.
void grouped_matmul(const Context& context, const GroupedGemm& gemm, std::span<const int32_t> ends);

/// Narrows a pass to the tokens that belong to a group, since the others may hold anything and must
/// not affect a scale. Zeroes the others' rows of Y or dX. X^T is saved at its buffer's start.
LinearForward grouped_tokens(const Context& context, const Recipe& recipe, LinearForward layer,
                             std::span<const int32_t> ends);
LinearBackward grouped_tokens(const Context& context, const Recipe& recipe, LinearBackward layer,
                              std::span<const int32_t> ends);

/// Calls `multiply` with the arguments of each of those plain GEMMs.
void for_each_group(const Context& context, const GroupedGemm& gemm, std::span<const int32_t> ends,
                    const GemmFunction& multiply);

/// Groups whose sizes are multiples of this keep all of a recipe's GEMMs on tensor cores.
int64_t group_alignment(const Recipe& recipe);

/// Whether fprop, and for `training` dgrad and wgrad too, suit a kernel that reads the groups' ends
/// on the device and multiplies them all in one launch. It takes E4M3 under at most one scale a
/// row, and gives bf16.
bool suits_single_launch(const Recipe& recipe, int64_t groups, int64_t in_features,
                         int64_t out_features, DType precision, bool training);

/// How a grouped layer should run on a device.
struct GroupPlan {
  bool single_launch = false;  ///< the layer suits that kernel, and the device has it
  /// What each group's size should be a multiple of. For a single launch in training it must be,
  /// and no group may be empty.
  int64_t alignment = 1;
};

/// Plans fprop, and for `training` dgrad and wgrad too.
GroupPlan plan_groups(const Context& context, const Recipe& recipe, int64_t groups,
                      int64_t in_features, int64_t out_features, DType precision, bool training);

/// An operand as the single launch's kernel takes it.
struct LaunchOperand {
  /// 16-byte aligned, with contiguous rows a multiple of 16 apart. For stacked weights, B_0.
  Matrix codes;
  int64_t group_stride = 0;  ///< in bytes, from one B_g to the next
  /// fp32 and contiguous, one for each row of `codes`: a row of them for each group, except that
  /// ragged rows need only one.
  ScratchMatrix scales;
  Buffer copied;  ///< holds the codes, if they had to be copied
};

struct SingleLaunch {
  LaunchOperand a;
  LaunchOperand b;
};

/// Refuses a GEMM that does not suit the kernel.
SingleLaunch prepare_single_launch(const Context& context, const GroupedGemm& gemm);

}  // namespace ottava
