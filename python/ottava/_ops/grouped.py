"""The shapes of a grouped layer's operators."""

from typing import Any

import torch
from torch import Tensor

from ottava import _hooks
from ottava._ops import ops
from ottava._ops.fake import register_fake, require_tensors
from ottava._ops.layout import empty_gradient


@torch.library.impl("ottava::grouped_linear", "CompositeImplicitAutograd")
def _(input: Tensor, weight: Tensor, offsets: Tensor, *others: object) -> object:
    require_tensors(input=input, weight=weight, offsets=offsets)
    return _hooks.call("grouped_linear", input, weight, offsets, *others)


@register_fake("ottava::grouped_forward", on_host=["offsets"])
def _(input: Tensor, weight: Tensor, scales: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return ops.linear_forward(input, weight, scales, None, None, *arguments[-4:])  # the same shapes


@register_fake("ottava::grouped_backward", on_host=["offsets"])
def _(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, _, _, transposed, offsets, *_, in_features, input_dtype, weight_dtype = arguments
    tokens, out_features = grad_output.shape
    sides = (in_features, out_features) if transposed else (out_features, in_features)
    return (
        empty_gradient(grad_output, input_dtype, tokens, in_features),
        empty_gradient(grad_output, weight_dtype, len(offsets), *sides),
    )
