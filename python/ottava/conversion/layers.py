"""One layer becomes an FP8 layer, or what it was before, by a change of class."""

from functools import cache
from typing import Any

from torch import nn

from ottava.conversion.adapters import adapter_for
from ottava.conversion.selection import HIGH_PRECISION
from ottava.nn.classes import change_class, derive, original_class
from ottava.nn.layer import Float8Layer
from ottava.nn.linear import Linear
from ottava.recipe import Recipe
from ottava.weights import hold


def to_fp8(layer: Any, recipe: Recipe) -> None:
    if not isinstance(layer, Float8Layer):
        original: type = type(layer)
        change_class(layer, _fp8_class(original))
    vars(layer).pop("_fp8_skipped", None)
    layer.take_recipe(recipe)


def to_high_precision(layer: Any, reason: str) -> None:
    if isinstance(layer, Float8Layer):
        original = nn.Linear if type(layer) is Linear else original_class(layer)
        if original is None:
            for weight in layer.weights():
                hold(weight, "plain", HIGH_PRECISION)
            layer.take_recipe(HIGH_PRECISION)
        else:
            change_class(layer, original)
            for name in ("_recipe", "scale_state", "_dither", "_dithered_recipe", "_is_reviewed"):
                vars(layer).pop(name, None)
    vars(layer)["_fp8_skipped"] = reason


@cache
def _fp8_class(original: type[nn.Module]) -> type[Float8Layer]:
    if original is nn.Linear:
        return Linear
    adapter = adapter_for(original)
    assert adapter is not None
    base = adapter.fp8_base
    bases = (original, Linear) if base is Linear else (base, original)
    return derive(original, bases, _blank_layer)


def _blank_layer(original: type) -> Float8Layer:
    return object.__new__(_fp8_class(original))
