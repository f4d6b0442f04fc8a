"""The shapes of the operators on packed weights."""

from typing import Any

import torch
from torch import Tensor

from ottava._ops.fake import register_fake, register_without_result
from ottava._ops.layout import matrix_shape, operand_bytes

register_without_result("ottava::adamw_update_packed")


@register_fake("ottava::pack_weight")
def _(values: Tensor, cast: str, key: Tensor | None) -> tuple[Tensor, Tensor]:
    size = operand_bytes(*matrix_shape(values.shape), cast)
    return (
        values.new_empty(size, dtype=torch.uint8),
        values.new_empty(values.numel(), dtype=torch.uint8),
    )


@register_fake("ottava::unpack_weight")
def _(codes: Tensor, remainder: Tensor, *arguments: Any) -> Tensor:
    *_, count, dtype, _ = arguments
    return codes.new_empty(count, dtype=dtype)


@register_fake("ottava::transpose_weight")
def _(codes: Tensor, remainder: Tensor, rows: int, cols: int, cast: str) -> Tensor:
    return codes.new_empty(operand_bytes(cols, rows, cast))
