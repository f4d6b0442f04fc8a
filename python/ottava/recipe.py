"""Recipes as Python values. The core owns their meaning and checks them; they cross as text."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from typing import Any

import torch

from ottava._ops import ops
from ottava._ops.layout import WHOLE, Block
from ottava._torch.compiler import constant_when_compiled

RECIPES: tuple[str, ...] = tuple(ops.recipe_names())
DEFAULT_RECIPE = "tensorwise"

MEASURED_RULES = "amax", "pow2", "pow2-floor"  # a scale follows its own block's amax


def _checked(operator: Callable[[str], str], text: str) -> str:
    """Restores an operator's ValueError, which later versions of torch make a RuntimeError."""
    try:
        return operator(text)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def as_block(block: object) -> Block:
    """A block argument as a pair, with None standing for the whole tensor."""
    if block is None:
        return WHOLE
    if not (
        isinstance(block, tuple | list)
        and len(block) == 2
        and all(isinstance(side, Integral) and not isinstance(side, bool) for side in block)
    ):
        raise TypeError(f"block must be None or two integers (rows, columns), not {block!r}")
    rows, cols = int(block[0]), int(block[1])
    if not ((rows == -1 or rows > 0) and (cols == -1 or cols > 0)):
        raise ValueError(
            f"a block's sides must be positive integers, or -1 for a whole axis, not {block}"
        )
    return rows, cols


def cast_text(format_name: str, block: Block, scale: str | float) -> str:
    """A cast as the text that operators take."""
    return f"{format_name}/{block[0]}x{block[1]}/{scale}"


@dataclass(frozen=True)
class Cast:
    """How one operand of a layer is quantised.

    Args:
        format: "e4m3", "e5m2" or "hif8".
        block: None for one scale, or the (rows, columns) that share one, where columns run along
            the axis that a GEMM sums over and -1 is a whole axis.
        scale: "amax", "pow2", "pow2-floor", "delayed", or a static number.
    """

    format: str = "e4m3"
    block: Block | None = None
    scale: str | float = field(default="amax", compare=False)  # `text` holds it as fp32 does
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        block = as_block(self.block)
        object.__setattr__(self, "block", None if block == WHOLE else block)
        object.__setattr__(
            self, "text", _checked(ops.check_cast, cast_text(self.format, block, self.scale))
        )

    @staticmethod
    @cache
    def parse(text: str) -> "Cast":
        """The cast whose `text` this is. A weight's dither is no part of it."""
        name, block, scale = _checked(ops.check_cast, "/".join(text.split("/")[:3])).split("/")
        rows, cols = block.split("x")
        return Cast(name, (int(rows), int(cols)), float(scale) if scale[0].isdigit() else scale)


@dataclass(frozen=True)
class Recipe:
    """How a layer quantises its operands; None keeps one in high precision.

    Args:
        input: the cast of X.
        weight: the cast of W.
        grad_output: the cast of dY.
        high_precision_weight_grad: compute dW from the unquantised X and dY.
        history: how many steps' amaxes a delayed scale remembers.
        reduce: "max" or "most_recent", over that history.
        margin: powers of two of headroom above a delayed amax.
        exact: multiply MX blocks exactly, even where folding them would be faster.
    """

    input: Cast | None = Cast()
    weight: Cast | None = Cast()
    grad_output: Cast | None = Cast("e5m2")
    high_precision_weight_grad: bool = False
    history: int = 16
    reduce: str = "max"
    margin: int = 0
    exact: bool = False
    text: str = field(init=False, repr=False, compare=False)
    is_delayed: bool = field(init=False, repr=False, compare=False)
    saves_fp8_input: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        casts = (self.input, self.weight, self.grad_output)
        for cast in casts:
            if not isinstance(cast, Cast | None):
                raise TypeError(f"a recipe's operands are ottava.Cast or None, not {cast!r}")
        for name in ("history", "margin"):
            if not isinstance(value := getattr(self, name), Integral):
                raise TypeError(f"{name} must be an integer, not {value!r}")
            vars(self)[name] = int(value)
        for name in ("high_precision_weight_grad", "exact"):
            if (value := getattr(self, name)) not in (False, True):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            vars(self)[name] = bool(value)
        text = (
            " ".join(cast.text if cast else "none" for cast in casts)
            + f" history={self.history} margin={self.margin} reduce={self.reduce}"
            + f" high_precision_weight_grad={self.high_precision_weight_grad:d}"
            + f" exact={self.exact:d}"
        )
        text = _checked(ops.check_recipe, text)
        is_delayed, saves_fp8_input = ops.recipe_traits(text)
        vars(self).update(text=text, is_delayed=is_delayed, saves_fp8_input=saves_fp8_input)

    @staticmethod
    @cache
    def named(name: str) -> "Recipe":
        """One of `ottava.RECIPES`, or the recipe whose `text` this is."""
        text = _checked(ops.check_recipe, name)
        words = text.split()
        x, w, dy = (None if word == "none" else Cast.parse(word) for word in words[:3])
        options = dict(word.split("=") for word in words[3:])
        recipe = Recipe(
            x,
            w,
            dy,
            "high_precision_weight_grad" in options,
            int(options.get("history", Recipe.history)),
            options.get("reduce", Recipe.reduce),
            int(options.get("margin", Recipe.margin)),
            "exact" in options,
        )
        vars(recipe)["text"] = text  # no other field holds the weight's dither
        return recipe

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def folded(self) -> "Recipe":
        """This recipe as Hopper runs it, with MX blocks folded into blocks of 128."""
        return Recipe.named(ops.fold_recipe(self.text))

    def on(self, device: torch.device | str) -> "Recipe":
        """This recipe as `device` runs it."""
        return Recipe.named(resolved_text(self.text, torch.device(device)))

    def __str__(self) -> str:
        return next((name for name in RECIPES if Recipe.named(name) == self), self.text)

    def __reduce__(self) -> tuple[object, ...]:
        return Recipe.named, (self.text,)


def as_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, str):
        return Recipe.named(recipe)
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be one of {RECIPES} or an ottava.Recipe, not {recipe!r}")
    return recipe


@cache
def _resolve(text: str, device: torch.device) -> str:
    return text if device.type == "meta" else ops.resolve_recipe(text, device)


@constant_when_compiled
def resolved_text(text: str, device: torch.device) -> str:
    """The text of the recipe that runs on `device`: what the layer's operators take."""
    return _resolve(text, device)
