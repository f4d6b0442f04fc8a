"""The operators that give a weight's cached operand."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake, require_tensors
from ottava._ops.layout import FLOAT_DTYPES


@register_fake("ottava::refresh_cache")
def _(
    values: Tensor, clock: Tensor, version: Tensor, operand: Tensor, cast: str, transposed: bool
) -> Tensor:
    return clock.new_empty(1, dtype=torch.int32)


@torch.library.impl("ottava::weight_operand", "default")
def _(weight: Tensor, recipe: str, transposed: bool) -> list[Tensor]:
    require_tensors(weight=weight)
    if weight.dtype not in FLOAT_DTYPES or weight.layout != torch.strided:
        raise ValueError(f"a weight must be a dense tensor of one of {FLOAT_DTYPES}")
    if weight.numel() and not weight.untyped_storage().nbytes():
        raise ValueError("the weight has no memory behind it")
    return [weight.clone()]
