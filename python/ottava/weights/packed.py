"""weights="packed": each value is its FP8 code and a byte of remainder, and nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._ops import ops
from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.tensors import foreach_copy_
from ottava.weights import chain
from ottava.weights.dither import is_coarse
from ottava.weights.excursion import Excursion
from ottava.weights.store import OperandParts, Store, WeightSpec, is_captured, is_traced


class Packed(Store):
    """Holds codes and remainders; see src/kernels/weights/packed_codec.h.

    Every rounding is stochastic, so that small changes count. Its noise is drawn from the values,
    and so is the same on every replica and after a resume.

    Attributes:
        codes: an operand buffer.
        remainder: empty in a weight of one byte.
        repeats: the checksum of the last result of arithmetic, and how often it has recurred.
        excursion: what was written to a frozen weight since it was one byte.
    """

    mode = "packed"
    parts = ("codes", "remainder", "repeats")

    excursion: Excursion | None = None
    is_replayed = False  # whether a CUDA graph uses these bytes, and holds the dither as it was

    def __init__(
        self, spec: WeightSpec, codes: Tensor, remainder: Tensor, repeats: Tensor | None = None
    ) -> None:
        self.spec = spec
        self.codes = codes
        self.remainder = remainder
        self.repeats = codes.new_zeros(2, dtype=torch.int32) if repeats is None else repeats

    @classmethod
    def holding(cls, values: Tensor, spec: WeightSpec) -> Self:
        with torch.inference_mode(False):
            values = values if values.dtype in FLOAT_DTYPES else values.float()
            key = _checksum(values) if values.dtype == torch.float32 else None
            return cls(spec, *ops.pack_weight(values, spec.text, key))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.remainder.nbytes

    @property
    def has_remainder(self) -> bool:
        return self.remainder.numel() == self.spec.numel

    def drop_remainder(self) -> None:
        """Rounds each value to its code."""
        chain.end()
        with torch.inference_mode(False):
            self.remainder, self.excursion = self.remainder.new_empty(0), None

    def ensure_remainder(self) -> None:
        """Prepares for training: a one-byte weight gets a remainder of zeros."""
        self.excursion = None
        if not self.has_remainder:
            self._add_remainder(wide=not self.codes.is_meta)

    def _add_remainder(self, wide: bool) -> None:
        if is_traced(self.codes):
            raise RuntimeError(
                "compiled code cannot write to a weight that was packed while frozen: "
                "unfreeze it and convert again"
            )
        self.set_width(wide or self.spec.dither.wide)
        with torch.inference_mode(False):
            self.remainder = self.codes.new_zeros(self.spec.numel)

    def set_width(self, wide: bool) -> None:
        spec = self.spec.with_width(wide)
        if not self.has_remainder:
            self.spec = spec
        elif spec != self.spec and not self.is_replayed:
            other = self.holding(self.exact(), spec)
            vars(self).update(spec=spec, codes=other.codes, remainder=other.remainder)

    def assign(self, other: "Packed") -> None:
        """Takes the bytes of a store of this spec. A dropped remainder returns if needed."""
        chain.take(self)
        self.excursion = None
        if not self.has_remainder and other.needs_remainder():
            self._add_remainder(wide=False)
        self._copy(other.codes, other.remainder)
        self.repeats.copy_(other.repeats)

    def needs_remainder(self) -> bool:
        """Whether any value lies off its code. Waits for the device."""
        return is_traced(self.codes) or (not self.codes.is_meta and bool(self.remainder.any()))

    def _copy(self, codes: Tensor, remainder: Tensor) -> None:
        if remainder.shape != self.remainder.shape:
            remainder = torch.zeros_like(self.remainder)
        if is_traced(codes):
            self.codes.copy_(codes)
            self.remainder.copy_(remainder)
        else:  # in one call, which Ctrl-C cannot split
            foreach_copy_([self.codes, self.remainder], [codes, remainder])

    def unpack(self, dtype: torch.dtype, span: range) -> Tensor:
        """A span of the flattened values."""
        if dtype not in FLOAT_DTYPES:
            return self.unpack(torch.float32, span).to(dtype)
        key = None if dtype == torch.float32 else _checksum(self.remainder)
        return ops.unpack_weight(*self._arguments(), span.start, len(span), dtype, key)

    def exact(self) -> Tensor:
        return self.unpack(torch.float32, range(self.spec.numel)).view(self.spec.shape)

    @classmethod
    def open(cls, stores: Sequence[Self]) -> list[Tensor]:
        return [store._open() for store in stores]

    def _open(self) -> Tensor:
        if is_traced(self.codes) or self.codes.is_meta:
            return self.exact()
        values = chain.take(self)
        expose([self])
        with torch.inference_mode(False):  # the chain may outlast it
            values = self.exact() if values is None or self.is_replayed else values
        if not self.has_remainder:
            self.excursion = Excursion()
        if self.excursion:
            self.excursion.begin_write(values)
        return values

    def commit(self, values: Tensor, arithmetic: bool) -> None:
        if self.excursion and self._return_to_one_byte(self.excursion, values):
            return
        key = _checksum(values)
        if arithmetic:  # an update that moved nothing must draw other noise, or it never will
            last, count = self.repeats.unbind()
            count = torch.where(key == last, count + 1, 0)
            self.repeats.copy_(torch.stack([key, count]))
            key = key + count
        if not self.has_remainder:
            written = type(self)(self.spec, *ops.pack_weight(values, self.spec.text, key))
            if not written.needs_remainder():
                self._copy(written.codes, self.remainder)
                return
            self._add_remainder(wide=not is_traced(values) and is_coarse(values))
        self._copy(*ops.pack_weight(values, self.spec.text, key))
        if not is_traced(values):
            chain.extend(self, values)

    def _return_to_one_byte(self, excursion: Excursion, values: Tensor) -> bool:
        tolerance = excursion.end_write(values)
        if tolerance is None or not self.has_remainder or self.is_replayed:
            return False
        nearest = self.holding(values, self.spec.with_width(False))
        nearest.drop_remainder()
        if not (nearest.exact() - values).norm() <= tolerance:
            return False
        vars(self).update(vars(nearest))
        return True

    def export(self) -> Tensor:
        return self.exact()

    def operand(self, transposed: bool) -> OperandParts:
        chain.end()
        return ops.transpose_weight(*self._arguments()) if transposed else self.codes, None

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        other = type(self)(self.spec, *(move(getattr(self, part)) for part in self.parts))
        spec = self.spec.for_tensor(other.codes)
        if spec.cast == self.spec.cast:
            return other
        refolded = self.holding(other.exact(), replace(spec, shape=self.spec.shape))
        if not self.has_remainder:
            refolded.drop_remainder()
        return refolded

    def zeros_on(self, device: torch.device) -> Self:
        """Stands in for uninitialised values, whose scales would flush the first ones written."""
        spec = self.spec.for_tensor(torch.empty((), device=device).expand(self.spec.shape))
        codes = torch.zeros(spec.operand_bytes(False), dtype=torch.uint8, device=device)
        return type(self)(spec, codes, codes.new_zeros(self.remainder.shape))

    def _arguments(self) -> tuple[Tensor, Tensor, int, int, str]:
        return self.codes, self.remainder, *self.spec.sides, self.spec.text


def expose(stores: Sequence[Packed]) -> None:
    """Prepares stores on one device for code that takes their bytes and may change them unseen."""
    chain.end()
    if is_captured(stores[0].device):
        for store in stores:
            store.is_replayed = True


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's whole 32-bit words, which any device adds up alike."""
    if tensor.dtype == torch.uint8:
        tensor = tensor[: len(tensor) // 4 * 4]
    return tensor.view(torch.int32).sum(dtype=torch.int32)


class Unpacked(Store):
    """A tensor made from packed weights that is on its way back into some, and so keeps all bits.

    DDP broadcasts weights as one flat tensor, whose 16-bit dtype would otherwise round them. FSDP2
    makes shards with `new_zeros`, and refuses these.
    """

    mode = "packed"
    parts = ("values",)

    def __init__(self, spec: WeightSpec, values: Tensor) -> None:
        self.spec = spec
        self.values = values

    @classmethod
    def holding(cls, values: Tensor, spec: WeightSpec) -> Self:
        return cls(spec, values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def exact(self) -> Tensor:
        return self.values

    def export(self) -> Tensor:
        return self.values.detach()

    def operand(self, transposed: bool) -> None:
        return None

    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(self.spec, move(self.values))
