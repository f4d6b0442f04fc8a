"""What lies behind a Float8Weight and all its views."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._ops.layout import matrix_shape, operand_bytes
from ottava._torch.dispatch import is_in_a_mode
from ottava.recipe import Recipe
from ottava.weights.dither import Dither

# A weight as a GEMM takes it: the `weight` and `weight_scales` of a layer's operators.
OperandParts = tuple[Tensor, Tensor | None]


@cache
def weight_cast(recipe: str) -> str | None:
    """The text of the cast that a recipe, given as text, applies to its weight."""
    cast = Recipe.named(recipe).weight
    return cast.text if cast else None


@dataclass(frozen=True)
class WeightSpec:
    """How one weight is held. It is cast as the matrix whose rows are all its leading axes."""

    shape: tuple[int, ...]
    recipe: str
    transposed: bool  # whether fprop takes that matrix's transpose
    cast: str  # on the weight's device, where MX blocks may be folded
    dither: Dither

    @staticmethod
    def of(like: Tensor, recipe: str, transposed: bool, dither: Dither) -> "WeightSpec":
        cast = weight_cast(Recipe.named(recipe).on(like.device).text)
        assert cast is not None
        return WeightSpec(tuple(like.shape), recipe, transposed, cast, dither)

    def for_tensor(self, like: Tensor) -> "WeightSpec":
        """The same recipe, for another shape or device."""
        return WeightSpec.of(like, self.recipe, self.transposed, self.dither)

    def with_width(self, wide: bool) -> "WeightSpec":
        return replace(self, dither=self.dither._replace(wide=wide))

    @cached_property
    def text(self) -> str:
        """The cast with its dither, as operators take it."""
        return self.dither.added_to(self.cast)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def sides(self) -> tuple[int, int]:
        return matrix_shape(self.shape)

    def operand_bytes(self, transposed: bool) -> int:
        return operand_bytes(*(self.sides[::-1] if transposed else self.sides), self.cast)


class Store(ABC):
    """Holds the values of one contiguous tensor, and gives its FP8 operands."""

    mode: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # the attributes that torch.compile sees, all tensors

    spec: WeightSpec
    is_moving = False  # whether its module is converting it, as in `module.to(...)`

    @classmethod
    @abstractmethod
    def holding(cls, values: Tensor, spec: WeightSpec) -> Self:
        """A store for an ordinary tensor, whose memory it may take over."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def exact(self) -> Tensor:
        """The values with all their bits, which must not be changed."""

    @classmethod
    def open(cls, stores: Sequence[Self]) -> list[Tensor]:
        """Begins a write: the `exact` values, changes to which count once they are committed."""
        return [store.exact() for store in stores]

    def commit(self, values: Tensor, arithmetic: bool) -> None:  # noqa: B027
        """Ends a write by storing what `open` gave. `arithmetic` is False for a copy or a fill."""

    def set_width(self, wide: bool) -> None:
        """Changes the dither, and keeps the values."""
        self.spec = self.spec.with_width(wide)

    @abstractmethod
    def export(self) -> Tensor:
        """The values with all their bits, for code outside ottava to keep."""

    @abstractmethod
    def operand(self, transposed: bool) -> OperandParts | None:
        """The matrix or its transpose, if this store has them in FP8."""

    @abstractmethod
    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        """An independent store, made of copies by `move`, which may change their device."""


def is_traced(tensor: Tensor) -> bool:
    """Whether a part of a store is one of the compiler's stand-ins."""
    return type(tensor) is not Tensor


def is_captured(device: torch.device) -> bool:
    """Whether a CUDA graph will replay what runs now, without its Python."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def runs_once(device: torch.device) -> bool:
    """Whether an operation now is neither traced nor captured for replay."""
    return not is_captured(device) and not is_in_a_mode()
