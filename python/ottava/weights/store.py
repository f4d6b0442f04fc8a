"""What lies behind a Float8Weight and all its views."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from ottava._shapes import matrix_shape, operand_bytes
from ottava.recipe import Cast, Recipe

# The `weight` and `weight_scales` of the layer's operators.
Operand = tuple[Tensor, Tensor | None]


@cache
def weight_cast(recipe: str) -> str | None:
    """The text of the cast that a recipe, given as text, applies to its weight."""
    cast = Recipe.named(recipe).weight
    return cast.text if cast else None


@dataclass(frozen=True)
class Layout:
    """How a tensor is quantised: as the matrix whose rows are all its leading axes."""

    shape: tuple[int, ...]
    recipe: str
    transposed: bool  # whether the forward product takes that matrix's transpose
    cast: str  # on the weight's device, where MX blocks may be folded

    @staticmethod
    def of(like: Tensor, recipe: str, transposed: bool) -> "Layout":
        cast = weight_cast(Recipe.named(recipe).on(like.device).text)
        assert cast is not None
        return Layout(tuple(like.shape), recipe, transposed, cast)

    def for_tensor(self, like: Tensor) -> "Layout":
        """The same recipe, for another shape or device."""
        return Layout.of(like, self.recipe, self.transposed)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def sides(self, transposed: bool) -> tuple[int, int]:
        rows, cols = matrix_shape(self.shape)
        return (cols, rows) if transposed else (rows, cols)

    def operand_bytes(self, transposed: bool) -> int:
        return operand_bytes(*self.sides(transposed), Cast.parse(self.cast))


class Store(ABC):
    """The values of one contiguous tensor."""

    mode: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # the attributes that torch.compile sees, all tensors

    layout: Layout
    is_moving = False  # whether its module is converting it, as in `module.to(...)`

    @classmethod
    @abstractmethod
    def holding(cls, values: Tensor, layout: Layout) -> Self:
        """A store for an ordinary tensor, whose memory it may take over."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def read(self, dtype: torch.dtype) -> Tensor:
        """The values, for an operation that neither changes nor keeps them."""

    @abstractmethod
    def exact(self) -> Tensor:
        """The values with all their bits. Changes to them count once they are committed."""

    @classmethod
    @abstractmethod
    def commit(cls, written: Sequence[tuple[Self, Tensor]], arithmetic: bool) -> None:
        """Ends a write to the `exact` values of some stores, by arithmetic or by a copy."""

    @abstractmethod
    def export(self) -> Tensor:
        """The values with all their bits, for code outside ottava to keep."""

    @abstractmethod
    def operand(self, transposed: bool) -> Operand | None:
        """The matrix or its transpose, if this store has them in FP8."""

    @abstractmethod
    def copied(self, move: Callable[[Tensor], Tensor]) -> Self:
        """An independent store, made of copies by `move`, which may change their device."""


def is_traced(tensor: Tensor) -> bool:
    """Whether a part of a store is one of the compiler's stand-ins."""
    return type(tensor) is not Tensor
