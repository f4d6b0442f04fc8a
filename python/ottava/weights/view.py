"""A tensor that is a view of a store's values, and the ways to read it."""

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._torch.subclass import Geometry, WrapperTensor
from ottava.weights.packed import Packed
from ottava.weights.store import OperandParts, Store, weight_cast


class WeightView(WrapperTensor):
    """The base of Float8Weight, with all that dispatch needs, so that neither imports the other."""

    store: Store
    is_whole: bool  # whether it is the store's tensor itself, and no other view of it
    keeps_mode = True  # whether a copy on another device is held likewise

    def __new__(
        cls, store: Store, dtype: torch.dtype, view: Geometry | None = None, inference: bool = False
    ) -> Self:
        with torch.inference_mode(inference):
            self = cls.blank(view or Geometry(store.spec.shape), dtype, store.device)
        self.store = store
        self.is_whole = view is None or (self.shape == store.spec.shape and self.is_contiguous())
        return self

    @property
    def is_one_byte(self) -> bool:
        return isinstance(self.store, Packed) and not self.store.has_remainder

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self)

    def within(self, values: Tensor) -> Tensor:
        """This view's part of its store's values."""
        if self.is_whole:
            return values
        offset = values.storage_offset() + self.storage_offset()
        return values.as_strided(self.shape, self.stride(), offset)

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor, which must be neither changed nor kept.

        Only the part of a packed weight that this view spans is unpacked, and to `dtype` if given.
        """
        if not isinstance(self.store, Packed):
            values = self.within(self.store.exact())
            return values if dtype or values.dtype == self.dtype else values.to(self.dtype)
        first = int(self.storage_offset())
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        span = range(first, first + last + 1) if self.numel() else range(0)
        return self.store.unpack(dtype or self.dtype, span).as_strided(self.shape, self.stride())

    def exact(self) -> Tensor:
        """Reads with every bit, which for a packed weight takes fp32."""
        return self.read(torch.float32)

    def export(self) -> Tensor:
        """An ordinary tensor with every bit: a cached weight's memory, or a packed one's copy."""
        return self.within(self.store.export())

    def fp8_operand(self, recipe: str, transposed: bool) -> OperandParts | None:
        """This matrix or its transpose in FP8, if the store has it for this recipe."""
        spec = self.store.spec
        if spec.cast != weight_cast(recipe):
            return None
        if self.is_whole:
            return self.store.operand(transposed)
        if self.ndim == 2 and self.shape[::-1] == spec.shape and self.stride() == (1, len(self)):
            return self.store.operand(not transposed)
        return None


def no_raw_memory(weight: WeightView) -> RuntimeError:
    return RuntimeError(
        f"a {weight.store.mode} weight gives no access to raw memory: take its values from "
        'state_dict(), or convert again with weights="plain"'
    )
