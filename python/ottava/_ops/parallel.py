"""The shapes of a layer's steps as operators, for passes that communicate between them."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake, register_without_result
from ottava._ops.layout import WHOLE, block_grid, cast_of, empty_quantized, matrix_shape, rules_of

register_without_result("ottava::matmul_into")


def _fp8_cast(recipe: str, role: int) -> str:
    if (cast := cast_of(recipe, role)) is None:
        raise ValueError("the recipe keeps this operand in high precision")
    return cast


@register_fake("ottava::operand_bases")
def _(input: Tensor, recipe: str, role: int, state: Tensor | None) -> tuple[Tensor, Tensor]:
    block = rules_of(_fp8_cast(recipe, role)).block
    rows, cols = matrix_shape(input.shape)
    return (
        input.new_empty(block_grid(block, rows, cols), dtype=torch.float32),
        input.new_empty(
            block_grid(block, cols, rows) if block != WHOLE else (0,), dtype=torch.float32
        ),
    )


@register_fake("ottava::cast_operand")
def _(
    input: Tensor,
    recipe: str,
    role: int,
    state: Tensor | None,
    direct: bool,
    transposed: bool,
    sum_rows: bool,
    basis: Tensor | None,
    basis_t: Tensor | None,
) -> list[Tensor]:
    cast = _fp8_cast(recipe, role)

    def orientation(wanted: bool, rows: int, cols: int) -> tuple[Tensor, ...]:
        if wanted:
            return empty_quantized(input, rows, cols, cast)
        return (input.new_empty((0, cols), dtype=torch.uint8),) * 2

    rows, cols = matrix_shape(input.shape)
    return [
        *orientation(direct, rows, cols),
        *orientation(transposed, cols, rows),
        input.new_empty(int(rules_of(cast).is_delayed), dtype=torch.float32),
        input.new_empty(cols if sum_rows else 0, dtype=torch.float32),
    ]
