"""A matrix as the GEMM operators take it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.layout import WHOLE, Block, block_grid
from ottava.recipe import Cast, as_block, cast_text


class Operand(NamedTuple):
    """Codes with their scales, a buffer in the operand layout, or a matrix with no `cast`."""

    data: Tensor
    scales: Tensor | None = None
    cast: str = ""

    @property
    def block(self) -> Block:
        return as_block(Cast.parse(self.cast).block) if self.cast else WHOLE

    def t(self) -> "Operand":
        if self.scales is None:
            return Operand(self.data.t())
        cast, (rows, cols) = Cast.parse(self.cast), self.block
        return Operand(
            self.data.t(), self.scales.t(), cast_text(cast.format, (cols, rows), cast.scale)
        )

    def rows(self, first: int, count: int) -> "Operand":
        """A run of rows that starts where a block does."""
        scales, block = self.scales, self.block
        if scales is not None and block[0] != -1:
            scales = scales.narrow(0, first // block[0], block_grid(block, count, 0)[0])
        return Operand(self.data.narrow(0, first, count), scales, self.cast)

    def laid_out(self) -> "Operand":
        """Puts transposed codes in the operand layout once, so that each GEMM need not."""
        if self.scales is None or self.data.is_contiguous():
            return self
        return Operand(ops.to_operand_layout(self.data, self.scales, self.cast), None, self.cast)


def multiply(
    out: Tensor,
    a: Operand,
    b_t: Operand,
    bias: Tensor | None = None,
    *,
    precision: torch.dtype,
    gemm: int | None = None,
) -> Tensor:
    """Writes a @ b_t.T + bias into the contiguous `out`, whose leading axes are rows."""
    ops.matmul_into(out.view(len(a.data), out.shape[-1]), *a, *b_t, bias, precision, gemm)
    return out
