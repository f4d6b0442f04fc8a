"""weights="cached": the values, and FP8 operands that last until the values change."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._ops import ops
from ottava._ops.layout import CACHE_VERSION_BYTES
from ottava._torch.dispatch import outside_modes
from ottava._torch.tensors import foreach_add_, shares_memory
from ottava.weights.store import OperandParts, Store, WeightSpec, is_traced, runs_once

_LOAN = -1 << 63  # the clock's sign bit, set while others can write to the values


@dataclass(frozen=True)
class Reuse:
    """How often a weight's FP8 operands were found current, and how often they were cast."""

    hits: int = 0
    misses: int = 0


class Cached(Store):
    """Every write advances a clock on the device, and each operand knows the time of its cast.

    An ordinary tensor that shares the values' memory, such as a state dict's, can write unseen.
    The values are on loan for as long as there is one, and each use then casts them.
    """

    mode = "cached"
    parts = ("values", "clock", "buffer", "version", "buffer_t", "version_t")

    def __init__(self, spec: WeightSpec, values: Tensor, clock: Tensor, *caches: Tensor) -> None:
        self.spec = spec
        self.values = values
        self.on_loan = False
        self._clock = clock
        self._caches = {bool(i): caches[2 * i : 2 * i + 2] for i in range(len(caches) // 2)}
        self._written_in_graph = False

    @classmethod
    def holding(cls, values: Tensor, spec: WeightSpec) -> Self:
        with torch.inference_mode(False):
            # References to memory that torch does not own, such as an array's, cannot be counted.
            foreign = not is_traced(values) and not values.untyped_storage().resizable()
            if foreign or values.is_inference() or not values.is_contiguous():
                values = values.clone(memory_format=torch.contiguous_format)
            return cls(spec, values, values.new_ones(1, dtype=torch.int64))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(buffer.nbytes for buffer, _ in self._caches.values())

    @property
    def clock(self) -> Tensor:
        """One int64 that every write raises. It is negative while the values are on loan."""
        if self.on_loan and not self.is_lent() and runs_once(self.device):
            self.on_loan = False
            self._clock.add_(1).bitwise_and_(~_LOAN)  # no worse if two threads do it
        return self._clock

    buffer = property(lambda self: self._cache(False)[0])
    version = property(lambda self: self._cache(False)[1])
    buffer_t = property(lambda self: self._cache(True)[0])
    version_t = property(lambda self: self._cache(True)[1])

    def exact(self) -> Tensor:
        return self.values

    @classmethod
    def open(cls, stores: Sequence[Self]) -> list[Tensor]:
        """Begins a write. The clocks advance first, so no interruption leaves a stale operand."""
        if is_traced(stores[0].values):
            for store in stores:
                store._clock.copy_(store._clock + 1)  # a functional graph may end in no other write
                store._written_in_graph = True
        else:
            foreach_add_([store._clock for store in stores], 1)
        return [store.values for store in stores]

    def set_width(self, wide: bool) -> None:
        self.open([self])
        super().set_width(wide)

    def export(self) -> Tensor:
        self.lend()
        return self.values.detach()

    def lend(self) -> None:
        """Distrusts the operands until nothing else refers to the values' memory."""
        if not self.on_loan:
            self.on_loan = True
            self._clock.bitwise_or_(_LOAN)

    def operand(self, transposed: bool) -> OperandParts:
        # GEMMs on the earlier values may be scheduled later, so their operand must survive.
        buffer, version = (self._blank if self._written_in_graph else self._cache)(transposed)
        cast = self.spec.text
        return buffer, ops.refresh_cache(self.values, self.clock, version, buffer, cast, transposed)

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        values = move(self.values)
        return self.holding(values, self.spec.for_tensor(values))

    def reuse(self) -> Reuse:
        """Counts the operands' hits and misses. Waits for the device."""
        versions = [version for _, version in self._caches.values() if not version.is_meta]
        counts = [version.view(torch.int64).tolist() for version in versions]
        return Reuse(sum(count[1] for count in counts), sum(count[2] for count in counts))

    def _cache(self, transposed: bool) -> tuple[Tensor, ...]:
        if transposed not in self._caches:
            self._caches[transposed] = self._blank(transposed)
        return self._caches[transposed]

    def _blank(self, transposed: bool) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), _outside_modes(self.values):
            return (
                self.values.new_empty(self.spec.operand_bytes(transposed), dtype=torch.uint8),
                self.values.new_zeros(CACHE_VERSION_BYTES, dtype=torch.uint8),
            )

    def is_lent(self) -> bool:
        """Whether an ordinary tensor shares the values' memory now."""
        return self.on_loan and shares_memory(self.values)


def _outside_modes(like: Tensor) -> AbstractContextManager[object]:
    """A real store's parts stay real, even if the compiler is the first to ask for them."""
    return nullcontext() if is_traced(like) else outside_modes()
