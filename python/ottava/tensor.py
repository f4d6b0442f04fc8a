"""Float8Tensor, and the functions that make and multiply one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.layout import WHOLE, Block, block_grid, matrix_shape
from ottava._torch.autograd import wants_derivative
from ottava.recipe import MEASURED_RULES, as_block, cast_text

_TORCH_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FORMATS = tuple(ops.format_names())
_STORED_VERSION = 1


class Float8Tensor:
    """8-bit codes and their scales: x ~ value(code) * scale. It carries no gradient.

    Blocks tile the matrix whose rows are all leading axes and whose columns are the last.

    Attributes:
        codes: uint8, of the tensor's shape.
        scales: one per block, as a matrix; float8_e8m0fnu for MX blocks, else float32.
        format: "e4m3", "e5m2" or "hif8".
        block: (rows, columns), or None for one scale.
    """

    def __init__(
        self, codes: Tensor, scales: Tensor, format: str = "e4m3", block: Block | None = None
    ) -> None:
        if not (isinstance(codes, Tensor) and isinstance(scales, Tensor)):
            raise TypeError("a Float8Tensor's codes and scales are tensors")
        if format not in _FORMATS:
            raise ValueError(f"unknown format {format!r}; choose from {_FORMATS}")
        if codes.dtype != torch.uint8:
            raise TypeError(f"codes must be uint8, not {codes.dtype}; use .view(torch.uint8)")
        self.codes = codes
        self.format = format
        self._block = as_block(block)
        grid = block_grid(self._block, *matrix_shape(codes.shape))
        if scales.shape != grid and not scales.numel() == math.prod(grid) == 1:
            raise ValueError(f"these blocks need scales of shape {grid}, not {tuple(scales.shape)}")
        self.scales = scales.reshape(grid)
        self._rule = "given"  # powers of two allow a faster GEMM
        self._transposed: tuple[Tensor, Tensor, Block] | None = None

    @property
    def block(self) -> Block | None:
        return None if self._block == WHOLE else self._block

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def has_both_layouts(self) -> bool:
        return self._transposed is not None

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and scales, in every orientation that is held."""
        other = self._transposed[:2] if self._transposed else ()
        return sum(part.nbytes for part in (self.codes, self.scales, *other))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, as an ordinary tensor."""
        codes, _, cast = as_operand(self)
        return ops.dequantize(codes, self.scales, cast, dtype).view(self.shape)

    def as_float8(self) -> Tensor:
        """The codes as one of torch's float8 dtypes, without a copy and without the scales."""
        if self.format not in _TORCH_DTYPES:
            raise TypeError(f"torch has no dtype for {self.format}; use .codes or .dequantize()")
        return self.codes.view(_TORCH_DTYPES[self.format])

    def to(self, device: torch.device | str) -> "Float8Tensor":
        """The same tensor on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() takes a device; use .dequantize({device})")
        device = torch.device(device)
        moved = sibling(self, self.codes.to(device), self.scales.to(device), self._block)
        if self._transposed:
            codes, scales, block = self._transposed
            moved._transposed = codes.to(device), scales.to(device), block
        return moved

    def t(self) -> "Float8Tensor":
        """The transpose of a matrix, without a copy: the other orientation if it is held."""
        if self.ndim != 2:
            raise ValueError(f"t() needs a matrix, not a tensor of shape {tuple(self.shape)}")
        if self._transposed is None:
            return sibling(self, self.codes.t(), self.scales.t(), (self._block[1], self._block[0]))
        other = sibling(self, *self._transposed)
        other._transposed = self.codes, self.scales, self._block
        return other

    def transpose(self, dim0: int, dim1: int) -> "Float8Tensor":
        """Swaps two axes: any two under one scale, else those of a matrix."""
        codes = self.codes.transpose(dim0, dim1)
        if self.ndim == 0 or dim0 % self.ndim == dim1 % self.ndim:
            return self
        if self.ndim == 2:
            return self.t()
        if self._block != WHOLE:
            raise ValueError(
                f"blocks of {self._block} allow no transpose of shape {tuple(self.shape)}; "
                "reshape it to a matrix first"
            )
        return sibling(self, codes, self.scales, WHOLE)

    def view(self, *shape: int | Sequence[int]) -> "Float8Tensor":
        """As Tensor.view, where every element keeps its block."""
        return self._reshaped(self.codes.view(*shape))  # type: ignore[arg-type]

    def reshape(self, *shape: int | Sequence[int]) -> "Float8Tensor":
        """As Tensor.reshape, where every element keeps its block."""
        return self._reshaped(self.codes.reshape(*shape))  # type: ignore[arg-type]

    def _reshaped(self, codes: Tensor) -> "Float8Tensor":
        old, new = matrix_shape(self.shape), matrix_shape(codes.shape)
        if old == new:
            same = sibling(self, codes, self.scales, self._block)
            same._transposed = self._transposed
            return same
        if self._block == WHOLE:
            return sibling(self, codes, self.scales, WHOLE)
        height, run = self._block[0], old[1] if self._block[1] == -1 else self._block[1]
        if height != 1 or run == 0 or old[1] % run or new[1] % run:
            raise ValueError(
                f"shape {tuple(codes.shape)} would split the {self._block} blocks of shape "
                f"{tuple(self.shape)}; dequantize it, or quantize after reshaping"
            )
        return sibling(self, codes, self.scales.reshape(new[0], new[1] // run), (1, run))

    def __matmul__(self, other: "Float8Tensor | Tensor") -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return matmul(other, self)

    def __repr__(self) -> str:
        blocks = "one scale" if self.block is None else f"block={self.block}"
        both = ", both layouts" if self.has_both_layouts else ""
        return (
            f"Float8Tensor(shape={tuple(self.shape)}, format={self.format}, {blocks}{both}, "
            f"device={self.device})"
        )

    def __getstate__(self) -> dict[str, object]:
        return {
            "version": _STORED_VERSION,
            "layout": (self.codes, self.scales, self._block),
            "transposed": self._transposed,
            "format": self.format,
            "rule": self._rule,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _STORED_VERSION:
            raise ValueError(f"a Float8Tensor of version {state['version']} needs a newer ottava")
        self.codes, self.scales, self._block = state["layout"]
        self._transposed = state["transposed"]
        self.format, self._rule = state["format"], state["rule"]


torch.serialization.add_safe_globals([Float8Tensor])


def sibling(like: Float8Tensor, codes: Tensor, scales: Tensor, block: Block) -> Float8Tensor:
    """Wraps other codes and scales that have the format and the scale rule of `like`."""
    other = Float8Tensor(codes, scales, like.format, block)
    other._rule = like._rule
    return other


def as_operand(x: Float8Tensor | Tensor) -> tuple[Tensor, Tensor | None, str]:
    """The matrix, its scales and its cast, as the operators take them."""
    if isinstance(x, Tensor):
        return x.reshape(matrix_shape(x.shape)), None, ""
    codes = x.codes.reshape(matrix_shape(x.shape))
    return codes, x.scales, cast_text(x.format, x._block, x._rule)


def quantize(
    x: Tensor,
    format: str = "e4m3",
    block: Block | None = None,
    scale: str | float | Tensor = "amax",
    *,
    both_layouts: bool = False,
) -> Float8Tensor:
    """Casts a float32, bfloat16 or float16 tensor to 8 bits.

    Args:
        x: the tensor.
        format: "e4m3", "e5m2" or "hif8".
        block: None for one scale, or the (rows, columns) that share one; -1 is a whole axis.
        scale: the rule "amax", "pow2" or "pow2-floor"; or the scale itself, as a number or as a
            tensor with one element or one per block.
        both_layouts: from the same read, also quantise the transpose, with the same block shape.
            `t()` then returns it.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize takes a tensor, not {type(x).__name__}")
    block = as_block(block)
    given = given_t = None
    if isinstance(scale, Tensor):
        rows, cols = matrix_shape(x.shape)
        given = _scale_grid(scale, block_grid(block, rows, cols), x.device)
        if both_layouts and block[0] != block[1]:
            if scale.numel() != 1:
                raise ValueError(f"the two layouts of {block} blocks cannot share given scales")
            given_t = _scale_grid(scale, block_grid(block, cols, rows), x.device)
        scale = "given"
    elif isinstance(scale, str) and scale not in MEASURED_RULES:
        raise ValueError(
            f"scale must be one of {MEASURED_RULES}, a number or a tensor, not {scale!r}"
        )

    text = cast_text(format, block, scale)
    codes, scales, codes_t, scales_t = ops.quantize(
        x.detach(), text, False, True, both_layouts, given, given_t
    )
    result = Float8Tensor(codes.view(x.shape), scales, format, block)
    if isinstance(scale, str):
        result._rule = scale
    if both_layouts:
        result._transposed = codes_t, scales_t, block
    return result


def _scale_grid(scale: Tensor, grid: tuple[int, int], device: torch.device) -> Tensor:
    scale = scale.detach().to(device, torch.float32)
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(grid)
    if scale.shape != grid and not (1 in grid and scale.numel() == math.prod(grid)):
        raise ValueError(f"these blocks need scales of shape {grid}, not {tuple(scale.shape)}")
    return scale.reshape(grid)


def matmul(
    a: Float8Tensor | Tensor,
    b: Float8Tensor | Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """a[..., K] @ b[K, N] + bias, summed in fp32. One operand may be an ordinary tensor."""
    if not (isinstance(a, Float8Tensor) or isinstance(b, Float8Tensor)):
        raise TypeError("matmul takes the results of ottava.quantize")
    if not isinstance(bias, Tensor | None):
        raise TypeError(f"the bias must be a tensor, not a {type(bias).__name__}")
    for operand in (a, b) if bias is None else (a, b, bias):
        if not isinstance(operand, Float8Tensor | Tensor):
            raise TypeError(f"matmul cannot take a {type(operand).__name__}")
        if isinstance(operand, Tensor) and wants_derivative(operand):
            raise ValueError("matmul has no gradient: detach its arguments, or use ottava.Linear")
    if a.ndim == 0 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    result = ops.matmul(*as_operand(a), *as_operand(b.t()), bias, dtype)
    return result.view(*a.shape[:-1], b.shape[1])
