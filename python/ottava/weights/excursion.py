"""A one-byte weight gives its second byte back when the writes that needed it are undone.

Unmerging an adapter leaves rounding errors, which would pile up over many merges. They look like
small updates, so what tells them apart is that the writes themselves cancel.
"""

import torch
from torch import Tensor

_PROBES = 4
_BF16_ERROR = 2**-7  # PEFT adds an adapter in fp32, and subtracts it in the weight's dtype
_PACKING_ERROR = 2**-10


class Excursion:
    """The sum of the writes since a weight was one byte, projected on a few random vectors."""

    def __init__(self) -> None:
        self._drift: Tensor | float = 0.0
        self._before: Tensor | None = None

    def begin_write(self, values: Tensor) -> None:
        self._before = values.clone()

    def end_write(self, values: Tensor) -> Tensor | None:
        """If this write undoes all earlier ones, how far that may leave `values` from codes."""
        assert self._before is not None
        change, self._before = values - self._before, None
        shape = change.shape[-1], _PROBES
        probes = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self._drift = drift = self._drift + change @ probes.to(change) * _PROBES**-0.5
        error = _BF16_ERROR * change.norm()
        return error + _PACKING_ERROR * values.norm() if drift.norm() <= error else None
