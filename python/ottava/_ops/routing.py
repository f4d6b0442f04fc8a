"""The shapes of the operator that sorts tokens by expert."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake


@register_fake("ottava::route_choices")
def _(choices: Tensor, experts: int, alignment: int, single_launch: bool) -> tuple[Tensor, ...]:
    count = choices.numel()
    rows = (count // alignment + experts) * alignment if alignment > 1 else count
    ends = choices.new_empty(experts, dtype=torch.int32)
    return choices.new_empty(choices.shape), ends, choices.new_empty(rows)
