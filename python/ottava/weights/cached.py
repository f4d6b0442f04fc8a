"""weights="cached": the values, and FP8 forms that last until the values change."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from typing_extensions import Self

from ottava._meta import register_fake
from ottava._ops import ops
from ottava.weights.store import Layout, Operand, Store, is_traced, runs_once

_refresh = ops.refresh_cache.default

_LEDGER_BYTES = 24  # see include/ottava/cache.h
_LOAN = -1 << 63  # the clock's sign bit, set while others can write to the values
_OWN_REFERENCES = 2  # to a storage: the tensor's, and the Python object's that is asked


@register_fake("ottava::refresh_cache")
def _(
    values: Tensor, clock: Tensor, ledger: Tensor, form: Tensor, cast: str, transposed: bool
) -> Tensor:
    return clock.new_empty(1, dtype=torch.int32)


@dataclass(frozen=True)
class Reuse:
    """How often a weight's FP8 forms were found current, and how often they were cast."""

    hits: int = 0
    misses: int = 0


class Cached(Store):
    """Every write advances a clock on the device, and each form knows the time of its cast.

    An ordinary tensor that shares the values' memory, such as a state dict's, can write unseen.
    The values are on loan for as long as there is one, and each use then casts them.
    """

    mode = "cached"
    parts = ("values", "clock", "form", "ledger", "form_t", "ledger_t")

    def __init__(self, layout: Layout, values: Tensor, clock: Tensor, *forms: Tensor) -> None:
        self.layout = layout
        self.values = values
        self.on_loan = False
        self._clock = clock
        self._forms = {bool(i): forms[2 * i : 2 * i + 2] for i in range(len(forms) // 2)}
        self._written_in_graph = False

    @classmethod
    def holding(cls, values: Tensor, layout: Layout) -> Self:
        with torch.inference_mode(False):
            # References to memory that torch does not own, such as an array's, cannot be counted.
            foreign = not is_traced(values) and not values.untyped_storage().resizable()
            if foreign or values.is_inference() or not values.is_contiguous():
                values = values.clone(memory_format=torch.contiguous_format)
            return cls(layout, values, values.new_ones(1, dtype=torch.int64))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(form.nbytes for form, _ in self._forms.values())

    @property
    def clock(self) -> Tensor:
        """One int64 that every write raises. It is negative while the values are on loan."""
        if self.on_loan and not self.is_lent() and runs_once(self.device):
            self.on_loan = False
            self._clock.add_(1).bitwise_and_(~_LOAN)  # no worse if two threads do it
        return self._clock

    form = property(lambda self: self._slot(False)[0])
    ledger = property(lambda self: self._slot(False)[1])
    form_t = property(lambda self: self._slot(True)[0])
    ledger_t = property(lambda self: self._slot(True)[1])

    def exact(self) -> Tensor:
        return self.values

    @classmethod
    def open(cls, stores: Sequence[Self]) -> list[Tensor]:
        """The clocks advance first, so that no interruption can leave a form stale."""
        if is_traced(stores[0].values):
            for store in stores:
                store._clock.copy_(store._clock + 1)  # a functional graph may end in no other write
                store._written_in_graph = True
        else:
            torch._foreach_add_([store._clock for store in stores], 1)
        return [store.values for store in stores]

    def set_width(self, wide: bool) -> None:
        self.open([self])
        super().set_width(wide)

    def export(self) -> Tensor:
        self.lend()
        return self.values.detach()

    def lend(self) -> None:
        """Distrusts the forms until nothing else refers to the values' memory."""
        if not self.on_loan:
            self.on_loan = True
            self._clock.bitwise_or_(_LOAN)

    def operand(self, transposed: bool) -> Operand:
        # Products on the earlier values may be scheduled later, so their form must survive.
        form, ledger = self._blank(transposed) if self._written_in_graph else self._slot(transposed)
        return form, _refresh(self.values, self.clock, ledger, form, self.layout.text, transposed)

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        values = move(self.values)
        return self.holding(values, self.layout.for_tensor(values))

    def reuse(self) -> Reuse:
        """Waits for the device."""
        ledgers = [ledger for _, ledger in self._forms.values() if not ledger.is_meta]
        counts = [ledger.view(torch.int64).tolist() for ledger in ledgers]
        return Reuse(sum(count[1] for count in counts), sum(count[2] for count in counts))

    def _slot(self, transposed: bool) -> tuple[Tensor, ...]:
        if transposed not in self._forms:
            self._forms[transposed] = self._blank(transposed)
        return self._forms[transposed]

    def _blank(self, transposed: bool) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), _outside_modes(self.values):
            return (
                self.values.new_empty(self.layout.operand_bytes(transposed), dtype=torch.uint8),
                self.values.new_zeros(_LEDGER_BYTES, dtype=torch.uint8),
            )

    def is_lent(self) -> bool:
        """Whether an ordinary tensor shares the values' memory now."""
        if not self.on_loan:
            return False
        storage = self.values.untyped_storage()
        references = torch._C._storage_Use_Count(storage._cdata)
        return references > _OWN_REFERENCES or (storage.is_shared() and self.values.is_cpu)


def _outside_modes(like: Tensor) -> AbstractContextManager[object]:
    """A real store's parts stay real, even if the compiler is the first to ask for them."""
    return nullcontext() if is_traced(like) else _disable_current_modes()
