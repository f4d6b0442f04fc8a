"""The shapes of the optimizer's operators, and the arguments that its updates share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.fake import register_fake, register_without_result
from ottava._ops.layout import STEP_STATUS_FLOATS


class UpdateArguments(NamedTuple):
    """What update operators take after the parameters. Tensor lists have one entry for each."""

    gradients: Sequence[Tensor]
    scales: Sequence[Tensor]  # empty unless the gradients are scaled fp16
    moments: Sequence[Tensor]
    steps: Sequence[Tensor]
    offsets: Sequence[int]
    status: Tensor
    device_lr: Tensor | None
    numbers: Sequence[float]  # lr, both betas, eps and weight_decay
    states: str
    amsgrad: bool
    maximize: bool

    def select(self, chosen: Sequence[int]) -> "UpdateArguments":
        """The arguments for the parameters at these positions."""
        changes: dict[str, Any] = {
            name: [values[i] for i in chosen]
            for name in ("gradients", "scales", "moments", "steps", "offsets")
            if (values := getattr(self, name))
        }
        return self._replace(**changes)


register_without_result(
    "ottava::add_squared_norm", "ottava::accumulate_gradient", "ottava::adamw_update"
)


@register_fake("ottava::compute_step_status")
def _(squared_norm: Tensor, *others: object) -> Tensor:
    return squared_norm.new_empty(STEP_STATUS_FLOATS, dtype=torch.float32)


@register_fake("ottava::decode_moments")
def _(moments: Tensor, count: int, states: str, amsgrad: bool) -> Tensor:
    return moments.new_empty((2 + amsgrad, count), dtype=torch.float32)


@register_fake("ottava::encode_moments")
def _(values: Tensor, states: str) -> Tensor:
    kinds, count = map(int, values.shape)
    return values.new_empty(ops.state_bytes(count, states, kinds == 3), dtype=torch.uint8)
