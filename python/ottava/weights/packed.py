"""weights="packed": each value is its FP8 code and a byte of remainder, and nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._meta import register_fake
from ottava._ops import FLOAT_DTYPES, ops
from ottava._shapes import matrix_shape, operand_bytes
from ottava.recipe import Cast
from ottava.weights.store import Layout, Operand, Store, is_traced


@register_fake("ottava::pack_weight")
def _(values: Tensor, cast: str, key: Tensor | None) -> tuple[Tensor, Tensor]:
    size = operand_bytes(*matrix_shape(values.shape), Cast.parse(cast))
    return (
        values.new_empty(size, dtype=torch.uint8),
        values.new_empty(values.numel(), dtype=torch.uint8),
    )


@register_fake("ottava::unpack_weight")
def _(
    codes: Tensor, remainder: Tensor, rows: int, cols: int, cast: str, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((rows, cols), dtype=dtype)


@register_fake("ottava::transpose_weight")
def _(codes: Tensor, remainder: Tensor, rows: int, cols: int, cast: str) -> Tensor:
    return codes.new_empty(operand_bytes(cols, rows, Cast.parse(cast)))


class Packed(Store):
    """See include/ottava/packed.h. `codes` is an operand buffer; `remainder` may be empty."""

    mode = "packed"
    parts = ("codes", "remainder")

    def __init__(self, layout: Layout, codes: Tensor, remainder: Tensor) -> None:
        self.layout = layout
        self.codes = codes
        self.remainder = remainder

    @classmethod
    def holding(cls, values: Tensor, layout: Layout) -> Self:
        with torch.inference_mode(False):
            values = values if values.dtype in FLOAT_DTYPES else values.float()
            return cls(layout, *ops.pack_weight(values, layout.cast, None))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.remainder.nbytes

    @property
    def has_remainder(self) -> bool:
        return self.remainder.numel() == self.layout.numel

    def drop_remainder(self) -> None:
        """Rounds each value to its code."""
        with torch.inference_mode(False):
            self.remainder = self.remainder.new_empty(0)

    def need_remainder(self) -> None:
        if self.has_remainder:
            return
        if is_traced(self.codes):
            raise RuntimeError(
                "compiled code cannot write to a weight that was packed while frozen: "
                "unfreeze it and convert again"
            )
        with torch.inference_mode(False):
            self.remainder = self.codes.new_zeros(self.layout.numel)

    def assign(self, codes: Tensor, remainder: Tensor) -> None:
        """Takes other values in this layout. A dropped remainder returns if they need it."""
        if not self.has_remainder and (is_traced(codes) or (not codes.is_meta and remainder.any())):
            self.need_remainder()
        self.codes.copy_(codes)
        if remainder.shape == self.remainder.shape:
            self.remainder.copy_(remainder)
        else:
            self.remainder.zero_()

    def read(self, dtype: torch.dtype) -> Tensor:
        if dtype not in FLOAT_DTYPES:
            return self.exact().to(dtype)
        values: Tensor = ops.unpack_weight(*self._arguments(), dtype)
        return values.view(self.layout.shape)

    def exact(self) -> Tensor:
        return self.read(torch.float32)

    @classmethod
    def commit(cls, written: Sequence[tuple[Self, Tensor]], arithmetic: bool) -> None:
        for store, values in written:
            # Small updates count only if they are rounded stochastically. Noise drawn from the
            # values changes with each step, and is the same on every replica and after a resume.
            key = values.view(torch.int32).sum(dtype=torch.int32) if arithmetic else None
            store.assign(*ops.pack_weight(values, store.layout.cast, key))

    def export(self) -> Tensor:
        return self.exact()

    def operand(self, transposed: bool) -> Operand:
        return ops.transpose_weight(*self._arguments()) if transposed else self.codes, None

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        other = type(self)(self.layout, move(self.codes), move(self.remainder))
        layout = Layout.of(other.codes, self.layout.recipe, self.layout.transposed)
        if layout.cast == self.layout.cast:
            return other
        refolded = self.holding(other.exact(), replace(layout, shape=self.layout.shape))
        if not self.has_remainder:
            refolded.drop_remainder()
        return refolded

    def zeros_on(self, device: torch.device) -> Self:
        """Stands in for uninitialised values, whose scales would flush the first ones written."""
        layout = self.layout.for_tensor(torch.empty((), device=device).expand(self.layout.shape))
        codes = torch.zeros(layout.operand_bytes(False), dtype=torch.uint8, device=device)
        return type(self)(layout, codes, codes.new_zeros(self.remainder.shape))

    def _arguments(self) -> tuple[Tensor, Tensor, int, int, str]:
        return self.codes, self.remainder, *self.layout.sides(False), self.layout.cast


class Unpacked(Store):
    """A tensor made from packed weights that is on its way back into some, and so keeps all bits.

    DDP broadcasts weights as one flat tensor, whose 16-bit dtype would otherwise round them. FSDP2
    makes shards with `new_zeros`, and refuses these.
    """

    mode = "packed"
    parts = ("values",)

    def __init__(self, layout: Layout, values: Tensor) -> None:
        self.layout = layout
        self.values = values

    @classmethod
    def holding(cls, values: Tensor, layout: Layout) -> Self:
        return cls(layout, values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def read(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def exact(self) -> Tensor:
        return self.values

    @classmethod
    def commit(cls, written: Sequence[tuple[Self, Tensor]], arithmetic: bool) -> None:
        """The values were written in place, and nothing is derived from them."""

    def export(self) -> Tensor:
        return self.values.detach()

    def operand(self, transposed: bool) -> None:
        return None

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(self.layout, move(self.values))
