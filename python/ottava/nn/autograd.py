"""What the backward pass of every kind of layer keeps, and how it gets that back.

Plain, fused, grouped and parallel layers all multiply an input X by weights W. dgrad needs W, and
wgrad needs X, so each is kept only if that gradient is wanted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava.weights import backward_operand


def output_dtype(input: Tensor) -> torch.dtype:
    """The dtype that nn.Linear would return."""
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return input.dtype


def dtype_if_trained(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype of a tensor's gradient, or None to tell a backward operator to skip it."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def refuse_double_backward() -> None:
    """Refuses create_graph=True, since backward's own graph would silently lack the FP8 GEMMs."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "an FP8 layer cannot be differentiated twice (create_graph=True); exclude it"
        )


def save(
    ctx: Any, input: Tensor, for_wgrad: Tensor, weights: Sequence[Tensor], *others: Tensor | None
) -> None:
    """Keeps the weights as Parameters, because FSDP2 could not free their FP8 transposes.

    Args:
        ctx: the autograd Function's.
        input: X.
        for_wgrad: X, its FP8 transpose, or a tensor from which backward makes X again.
        weights: those that multiply X.
        others: kept in any case.
    """
    kept = None
    for weight in weights:
        if weight.requires_grad:
            kept = for_wgrad
    ctx.weight_count = len(weights)
    ctx.save_for_backward(
        kept, *(weights if input.requires_grad else [None] * len(weights)), *others
    )


def restore(ctx: Any, recipe: str, transposed: bool = False) -> list[Any]:
    """What `save` was given after `input`, flat, with each weight as dgrad's (data, scales).

    What was not kept is None.
    """
    refuse_double_backward()
    saved = list(ctx.saved_tensors)
    for i in range(1, 1 + ctx.weight_count):
        weight = saved[i]
        saved[i] = (None, None) if weight is None else backward_operand(weight, recipe, transposed)
    return saved
