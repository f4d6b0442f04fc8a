"""The shapes of the operators for shards, parallel layers and sums in fp16."""

import torch
from torch import Tensor

from ottava._meta import register_fake, register_without_result
from ottava._shapes import empty_quantized, matrix_shape
from ottava.distributed.operand import cast_of
from ottava.recipe import Cast, Recipe, as_block, block_grid

_HALVES_BLOCK = 1, 1024


def _fp8_cast(text: str, role: int) -> Cast:
    cast = cast_of(Recipe.named(text), role)
    if cast is None:
        raise ValueError("the recipe keeps this operand in high precision")
    return cast


register_without_result(
    "ottava::propose_scales", "ottava::cast_shard", "ottava::matmul_into", "ottava::decode_scaled_fp16"
)


@register_fake("ottava::propose_exponents")
def _(values: Tensor) -> Tensor:
    grid = block_grid(_HALVES_BLOCK, *matrix_shape(values.shape))
    return values.new_empty(grid, dtype=torch.uint8)


@register_fake("ottava::encode_scaled_fp16")
def _(values: Tensor, exponents: Tensor, terms: int) -> Tensor:
    return values.new_empty(matrix_shape(values.shape), dtype=torch.float16)


@register_fake("ottava::operand_bases")
def _(input: Tensor, recipe: str, role: int, state: Tensor | None) -> tuple[Tensor, Tensor]:
    block = _fp8_cast(recipe, role).block
    rows, cols = matrix_shape(input.shape)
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
    cast = _fp8_cast(recipe, role)

    def layout(wanted: bool, rows: int, cols: int) -> tuple[Tensor, ...]:
        if wanted:
            return empty_quantized(input, rows, cols, cast)
        return (input.new_empty((0, cols), dtype=torch.uint8),) * 2

    rows, cols = matrix_shape(input.shape)
    return [
        *layout(direct, rows, cols),
        *layout(transposed, cols, rows),
        input.new_empty(int(cast.scale == "delayed"), dtype=torch.float32),
        input.new_empty(cols if sum_rows else 0, dtype=torch.float32),
    ]
