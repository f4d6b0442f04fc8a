"""The core's rules for shapes and layouts, for sizes that may be symbolic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ottava.recipe import POWER_OF_TWO_RULES, Cast, as_block, block_grid

_PADDING = 16


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Of the matrix whose rows are all leading axes."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _scale_dtype(cast: Cast) -> torch.dtype:
    mx = cast.block in ((1, 32), (32, 1), (32, 32)) and cast.scale in POWER_OF_TWO_RULES
    return torch.float8_e8m0fnu if mx else torch.float32


def operand_bytes(rows: int, cols: int, cast: Cast) -> int:
    """As in src/core/layout.cpp."""
    rows, cols = round_up(rows, _PADDING), round_up(cols, _PADDING)
    down, across = block_grid(as_block(cast.block), rows, cols)
    if cast.block == (128, 128):
        across = round_up(across, 4)
    return rows * cols + down * across * _scale_dtype(cast).itemsize


def empty_quantized(like: Tensor, rows: int, cols: int, cast: Cast) -> tuple[Tensor, Tensor]:
    """The codes and scales of a cast, uninitialised."""
    return (
        like.new_empty((rows, cols), dtype=torch.uint8),
        like.new_empty(block_grid(as_block(cast.block), rows, cols), dtype=_scale_dtype(cast)),
    )


def empty_gradient(like: Tensor, dtype: torch.dtype | None, *shape: int) -> Tensor:
    """A backward operator's result, which has no elements unless a dtype asks for it."""
    return like.new_empty(shape if dtype else 0, dtype=dtype or torch.float32)
