"""The shapes of the layer's and the tensor's operators, for torch.compile and the meta device."""

import math

import torch
from torch import Tensor

from ottava._meta import register_fake
from ottava.recipe import Block, Cast, Recipe, as_block, block_grid

_PADDING = 16


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def _as_matrix(tensor: Tensor) -> tuple[int, int]:
    return math.prod(tensor.shape[:-1]), tensor.shape[-1] if tensor.ndim else 1


def scale_dtype(cast: Cast) -> torch.dtype:
    """CastSpec::scale_dtype."""
    mx = cast.block in ((1, 32), (32, 1), (32, 32)) and cast.scale in ("pow2", "pow2-floor")
    return torch.float8_e8m0fnu if mx else torch.float32


def operand_bytes(rows: int, cols: int, cast: Cast) -> int:
    """The core's operand_bytes, for sizes that may be symbolic."""
    rows, cols = _round_up(rows, _PADDING), _round_up(cols, _PADDING)
    down, across = block_grid(as_block(cast.block), rows, cols)
    if cast.block == (128, 128):
        across = _round_up(across, 4)
    return rows * cols + down * across * scale_dtype(cast).itemsize


def _quantized(like: Tensor, rows: int, cols: int, cast: Cast) -> tuple[Tensor, Tensor]:
    return (
        like.new_empty((rows, cols), dtype=torch.uint8),
        like.new_empty(block_grid(as_block(cast.block), rows, cols), dtype=scale_dtype(cast)),
    )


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
    def layout(wanted: bool, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        if wanted:
            return _quantized(input, rows, cols, Cast.parse(cast))
        return input.new_empty(0, dtype=torch.uint8), input.new_empty(0, dtype=torch.float32)

    rows, cols = _as_matrix(input)
    return *layout(direct, rows, cols), *layout(transposed, cols, rows)


@register_fake("ottava::amax")
def _(input: Tensor, block_rows: int, block_cols: int) -> Tensor:
    block: Block = (block_rows, block_cols)
    return input.new_empty(block_grid(block, *_as_matrix(input)), dtype=torch.float32)


@register_fake("ottava::dequantize")
def _(codes: Tensor, scales: Tensor, cast: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(_as_matrix(codes), dtype=dtype)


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
    return a.new_empty((_as_matrix(a)[0], _as_matrix(b_t)[0]), dtype=dtype)


@register_fake("ottava::pack_operand")
def _(codes: Tensor, scales: Tensor, cast: str) -> Tensor:
    return codes.new_empty(operand_bytes(*_as_matrix(codes), Cast.parse(cast)))


@register_fake("ottava::unpack_operand")
def _(buffer: Tensor, rows: int, cols: int, cast: str) -> tuple[Tensor, Tensor]:
    return _quantized(buffer, rows, cols, Cast.parse(cast))


@register_fake("ottava::linear_forward")
def _(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    out_features: int,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x, w = Recipe.named(recipe).input, Recipe.named(recipe).weight
    tokens, features = _as_matrix(input)
    measures_weight = w is not None and w.block is None and isinstance(w.scale, str)
    amax_count = int(x is not None and x.scale == "delayed")
    amax_count += measures_weight and weight.is_floating_point()
    saved_bytes = operand_bytes(features, tokens, x) if save_input and x else 0
    return (
        input.new_empty((*input.shape[:-1], out_features), dtype=dtype),
        input.new_empty(saved_bytes, dtype=torch.uint8),
        input.new_empty(amax_count, dtype=torch.float32),
    )


@register_fake("ottava::linear_backward")
def _(
    grad_output: Tensor,
    input: Tensor | None,
    input_scales: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    amax: Tensor | None,
    state: Tensor | None,
    recipe: str,
    in_features: int,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    def gradient(dtype: torch.dtype | None, *shape: int) -> Tensor:
        return grad_output.new_empty(shape if dtype else 0, dtype=dtype or torch.float32)

    *leading, out_features = grad_output.shape
    return (
        gradient(input_dtype, *leading, in_features),
        gradient(weight_dtype, out_features, in_features),
        gradient(bias_dtype, out_features),
    )


@register_fake("ottava::advance_histories")
def _(states: list[Tensor], recipes: list[str]) -> None:
    return None
