"""The shapes of the operators behind Float8Tensor."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake
from ottava._ops.layout import empty_quantized, matrix_shape, operand_bytes


@register_fake("ottava::quantize")
def _(
    input: Tensor,
    cast: str,
    gradient: bool,
    direct: bool,
    transposed: bool,
    basis: Tensor | None,
    basis_t: Tensor | None,
) -> tuple[Tensor, ...]:
    def orientation(wanted: bool, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        if wanted:
            return empty_quantized(input, rows, cols, cast)
        return input.new_empty(0, dtype=torch.uint8), input.new_empty(0, dtype=torch.float32)

    rows, cols = matrix_shape(input.shape)
    return *orientation(direct, rows, cols), *orientation(transposed, cols, rows)


@register_fake("ottava::dequantize")
def _(codes: Tensor, scales: Tensor, cast: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(matrix_shape(codes.shape), dtype=dtype)


@register_fake("ottava::matmul")
def _(
    a: Tensor,
    a_scales: Tensor | None,
    a_cast: str,
    b_t: Tensor,
    b_scales: Tensor | None,
    b_cast: str,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return a.new_empty((matrix_shape(a.shape)[0], matrix_shape(b_t.shape)[0]), dtype=dtype)


@register_fake("ottava::to_operand_layout")
def _(codes: Tensor, scales: Tensor, cast: str) -> Tensor:
    return codes.new_empty(operand_bytes(*matrix_shape(codes.shape), cast))
