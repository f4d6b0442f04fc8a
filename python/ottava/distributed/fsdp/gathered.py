"""The parameter that FSDP2 puts on a layer while it runs: FP8 codes that look like a tensor."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.layout import matrix_shape, operand_bytes
from ottava._torch.dispatch import Arguments, OpOverload, aten, is_mutating, tree_map_only
from ottava._torch.subclass import Geometry, WrapperTensor
from ottava.weights.store import OperandParts, is_traced, weight_cast

_ALIASES = {aten.detach, aten.alias, aten.view, aten.view_as, aten.as_strided}
_Context = tuple[str, torch.dtype, torch.device]


class Source(Protocol):
    """Holds what was gathered of one weight, and fetches what was not."""

    def operand(self, transposed: bool) -> tuple[Tensor, Tensor]: ...

    def values(self) -> Tensor: ...


# Compiled code names a source by a tensor that holds its number, so layers share their graphs.
_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class GatheredWeight(WrapperTensor):
    """FP8 layers take its codes. Other readers get the exact values, if all ranks ask for them."""

    handle: Tensor
    cast: str
    source: Source | None  # keeps it alive; None for the compiler's stand-ins

    def __new__(
        cls, handle: Tensor, cast: str, shape: Sequence[int], dtype: torch.dtype,
        device: torch.device, inference: bool = False,
    ) -> "GatheredWeight":  # fmt: skip
        with torch.inference_mode(inference):
            self = cls.blank(Geometry(shape), dtype, device)
        self.handle, self.cast = handle, cast
        self.source = None if is_traced(handle) else _sources[int(handle)]
        return self

    @staticmethod
    def of(
        source: Source, cast: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "GatheredWeight":
        number = next(_numbers)
        _sources[number] = source
        with torch.inference_mode(False):
            return GatheredWeight(torch.tensor([number], device="cpu"), cast, shape, dtype, device)

    def fp8_operand(self, recipe: str, transposed: bool) -> OperandParts:
        """The matrix or its transpose, as the layer's operators take it."""
        if weight_cast(recipe) != self.cast:
            raise RuntimeError("a layer's recipe cannot change after fully_shard: convert it first")
        if self.source is not None:
            operand = self.source.operand(transposed)
            return (ops.to_operand_layout(*operand, self.cast), None) if transposed else operand
        rows, cols = matrix_shape(self.shape)
        if transposed:
            rows, cols = cols, rows
        return _operand(self.handle, self.cast, transposed, rows, cols, self.device), None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Arguments = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func.overloadpacket in _ALIASES and isinstance(first, cls) and first.keeps_shape(args):
            arguments = first.shape, first.dtype, first.device, first.is_inference()
            return cls(first.handle, first.cast, *arguments)

        def values(weight: GatheredWeight) -> Tensor:
            if is_mutating(func) and (weight is first or weight is kwargs.get("out")):
                raise RuntimeError(
                    "a write to a gathered weight would be lost: reshard() its module first"
                )
            if weight.source is None or func.is_view:  # a view must outlive the resharding
                copy: Tensor = _values(weight.handle, weight.shape, weight.dtype, weight.device)
                return copy
            return weight.source.values()

        args, kwargs = tree_map_only(cls, values, (args, kwargs))
        return func(*args, **kwargs)

    def keeps_shape(self, args: Arguments) -> bool:
        """Whether one of the _ALIASES, given these arguments, gives the tensor as it is."""
        shape = getattr(args[1], "shape", args[1]) if len(args) > 1 else self.shape
        strides = args[2] if len(args) > 2 else self.stride()
        same_shape = isinstance(shape, Sequence) and tuple(shape) == self.shape
        return same_shape and tuple(strides) == self.stride()

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        return ["handle"], (self.cast, self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: _Context, sizes: Sequence[int], strides: Sequence[int]
    ) -> "GatheredWeight":
        cast, dtype, device = context
        return GatheredWeight(parts["handle"], cast, sizes, dtype, device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({self.cast}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _source(handle: Tensor) -> Source:
    source = _sources.get(int(handle))
    if source is None:
        raise ValueError("this handle names no gathered weight")
    return source


# Compiled code may reuse the memory of a result, so these two return copies.
@torch.library.custom_op("ottava::gathered_operand", mutates_args=())
def _operand(
    handle: Tensor, cast: str, transposed: bool, rows: int, cols: int, device: torch.device
) -> Tensor:
    return ops.to_operand_layout(*_source(handle).operand(transposed), cast)


@_operand.register_fake
def _(
    handle: Tensor, cast: str, transposed: bool, rows: int, cols: int, device: torch.device
) -> Tensor:
    size = operand_bytes(rows, cols, cast)
    return torch.empty(size, dtype=torch.uint8, device=device)


@torch.library.custom_op("ottava::gathered_values", mutates_args=())
def _values(
    handle: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return _source(handle).values().clone()


@_values.register_fake
def _(handle: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
