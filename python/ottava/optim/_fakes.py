"""The shapes of the optimizer's operators."""

import torch
from torch import Tensor

from ottava._meta import register_fake, register_without_result
from ottava._ops import ops

_VERDICT_FLOATS = 3


register_without_result(
    "ottava::add_squared_norm", "ottava::accumulate_gradient", "ottava::adamw_update"
)


@register_fake("ottava::compute_step_status")
def _(squared_norm: Tensor, *others: object) -> Tensor:
    return squared_norm.new_empty(_VERDICT_FLOATS, dtype=torch.float32)


@register_fake("ottava::decode_moments")
def _(moments: Tensor, count: int, states: str, amsgrad: bool) -> Tensor:
    return moments.new_empty((2 + amsgrad, count), dtype=torch.float32)


@register_fake("ottava::encode_moments")
def _(values: Tensor, states: str) -> Tensor:
    kinds, count = map(int, values.shape)
    return values.new_empty(ops.state_bytes(count, states, kinds == 3), dtype=torch.uint8)
