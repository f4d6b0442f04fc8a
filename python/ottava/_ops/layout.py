"""The core's sizes and rules, asked for once and then applied to shapes that may be symbolic."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.dispatch import outside_modes

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# A layer's operands, and its GEMMs, numbered as in the core.
INPUT, WEIGHT, GRAD_OUTPUT = range(3)
FPROP, DGRAD, WGRAD = range(3)

CACHE_VERSION_BYTES, STEP_STATUS_FLOATS, SCALED_FP16_BLOCK = ops.fixed_sizes()

Block = tuple[int, int]  # the rows and columns that share a scale; -1 is a whole axis
WHOLE: Block = (-1, -1)


class CastRules(NamedTuple):
    """A cast's OperandLayout (see include/ottava/quantized.h), and how it finds its scales."""

    padding: int
    block: Block
    scale_row_multiple: int
    scale_dtype: torch.dtype
    is_delayed: bool
    gives_powers_of_two: bool
    is_measured_by_producer: bool  # whether a norm or a gate takes its amaxes while it writes


@cache
def rules_of(cast: str) -> CastRules:
    with outside_modes():  # a tracer would record these calls
        padding, rows, cols, multiple, scale_bytes = ops.operand_layout(cast)
        dtype = torch.float8_e8m0fnu if scale_bytes == 1 else torch.float32
        return CastRules(padding, (rows, cols), multiple, dtype, *ops.cast_traits(cast))


@cache
def cast_of(recipe: str, role: int) -> str | None:
    """The cast that a recipe gives an operand, or None if that stays in high precision."""
    with outside_modes():
        return ops.recipe_cast(recipe, role)


@cache
def saved_amax_count(recipe: str, weight_is_cast: bool) -> int:
    with outside_modes():
        return ops.saved_amax_count(recipe, weight_is_cast)


class HistoryLayout(NamedTuple):
    """The shape of one weight's scale state for delayed scaling; see include/ottava/history.h."""

    rows: int
    cols: int
    observed: int  # the column of this step's amaxes


@cache
def history_layout(recipe: str) -> HistoryLayout:
    with outside_modes():
        return HistoryLayout(*ops.history_layout(recipe))


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The shape of the matrix whose rows are all leading axes."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def block_grid(block: Block, rows: int, cols: int) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across."""
    return (
        1 if block[0] == -1 else (rows + block[0] - 1) // block[0],
        1 if block[1] == -1 else (cols + block[1] - 1) // block[1],
    )


def operand_bytes(rows: int, cols: int, cast: str) -> int:
    """The size of the buffer that holds a matrix as a GEMM reads it."""
    rules = rules_of(cast)
    rows, cols = round_up(rows, rules.padding), round_up(cols, rules.padding)
    down, across = block_grid(rules.block, rows, cols)
    scales = down * round_up(across, rules.scale_row_multiple)
    return rows * cols + scales * rules.scale_dtype.itemsize


def empty_quantized(like: Tensor, rows: int, cols: int, cast: str) -> tuple[Tensor, Tensor]:
    """The codes and scales of a cast, uninitialised."""
    rules = rules_of(cast)
    return (
        like.new_empty((rows, cols), dtype=torch.uint8),
        like.new_empty(block_grid(rules.block, rows, cols), dtype=rules.scale_dtype),
    )


def empty_gradient(like: Tensor, dtype: torch.dtype | None, *shape: int) -> Tensor:
    """A backward operator's result, which has no elements unless a dtype asks for it."""
    return like.new_empty(shape if dtype else 0, dtype=dtype or torch.float32)
