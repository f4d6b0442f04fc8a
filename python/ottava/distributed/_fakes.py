"""The shapes of the operators for shards and parallel layers."""

import torch
from torch import Tensor

from ottava._fakes import _as_matrix, _quantized
from ottava._meta import register_fake
from ottava.recipe import Cast, Recipe, as_block, block_grid


def _cast_of(text: str, role: int) -> Cast:
    recipe = Recipe.named(text)
    cast = (recipe.input, recipe.weight, recipe.grad_output)[role]
    if cast is None:
        raise ValueError("the recipe keeps this operand in high precision")
    return cast


@register_fake("ottava::propose_scales")
@register_fake("ottava::cast_shard")
@register_fake("ottava::matmul_into")
def _(*tensors: object) -> None:
    return None


@register_fake("ottava::operand_bases")
def _(input: Tensor, recipe: str, role: int, state: Tensor | None) -> tuple[Tensor, Tensor]:
    block = _cast_of(recipe, role).block
    rows, cols = _as_matrix(input)
    return (
        input.new_empty(block_grid(as_block(block), rows, cols), dtype=torch.float32),
        input.new_empty(block_grid(block, cols, rows) if block else (0,), dtype=torch.float32),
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
    cast = _cast_of(recipe, role)

    def layout(wanted: bool, rows: int, cols: int) -> tuple[Tensor, ...]:
        if wanted:
            return _quantized(input, rows, cols, cast)
        return (input.new_empty((0, cols), dtype=torch.uint8),) * 2

    rows, cols = _as_matrix(input)
    return [
        *layout(direct, rows, cols),
        *layout(transposed, cols, rows),
        input.new_empty(int(cast.scale == "delayed"), dtype=torch.float32),
        input.new_empty(cols if sum_rows else 0, dtype=torch.float32),
    ]
