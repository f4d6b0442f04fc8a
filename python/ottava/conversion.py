"""convert: a model's layers become FP8 layers in place, by a change of class."""

from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from torch import nn

from ottava import delayed
from ottava._checks import require_module
from ottava.break_even import TOO_SMALL
from ottava.classes import change_class, derive, original_class
from ottava.fused import fuse
from ottava.holding import check_weights, hold_weights
from ottava.layer import Float8Layer
from ottava.linear import Linear
from ottava.recipe import DEFAULT_RECIPE, Recipe, as_recipe
from ottava.selection import EXCLUDED, Filter, fp8_base, select

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: str | Recipe = DEFAULT_RECIPE,
    *,
    exclude: str | Iterable[str] = (),
    filter: Filter | None = None,
    exclude_small: bool = False,
    weights: str | None = None,
) -> Model:
    """Makes a model's linear layers run in FP8, in place, and returns it.

    Modules, Parameters, hooks and state-dict keys stay as they are. `ottava.summary` tells what
    was converted.

    Args:
        model: any module, an nn.Linear included.
        recipe: one of `ottava.RECIPES`, or an `ottava.Recipe`.
        exclude: globs over module names. Layers in or under a match run in high precision, also
            if an earlier call converted them.
        filter: `filter(module, name)` says whether this call converts a layer. Without it, a
            Hugging Face model's output heads, routers and adapters are left out.
        exclude_small: also excludes the layers that are too small to gain speed on a GPU.
        weights: "plain" casts a weight in each pass, "cached" once for each change, and "packed"
            keeps it as its FP8 code and one more byte, which a frozen weight goes without.
            Without it, each weight stays as it is held, which at first is "plain".
    """
    require_module(model, "convert")
    recipe = as_recipe(recipe)
    reasons = select(model, exclude, filter, exclude_small)
    chosen = [layer for layer, reason in reasons.items() if reason is None]
    check_weights(model, chosen, weights, recipe)

    for layer, reason in reasons.items():
        if reason is None:
            _to_fp8(layer, recipe)
        elif reason in (EXCLUDED, TOO_SMALL) or not isinstance(layer, Float8Layer):
            _to_high_precision(layer, reason)
    hold_weights(model, chosen, weights, recipe)
    fuse(model)
    if recipe.is_delayed:
        delayed.watch(model)
    return model


def _to_fp8(layer: Any, recipe: Recipe) -> None:
    if not isinstance(layer, Float8Layer):
        original: type = type(layer)
        change_class(layer, _fp8_class(original))
    vars(layer).pop("_fp8_skipped", None)
    layer._take_recipe(recipe)


def _to_high_precision(layer: Any, reason: str) -> None:
    if isinstance(layer, Float8Layer):
        original = nn.Linear if type(layer) is Linear else original_class(layer)
        if original is None:
            return  # FP8 is this class's own meaning
        change_class(layer, original)
        for name in ("_recipe", "scale_state"):
            vars(layer).pop(name, None)
    vars(layer)["_fp8_skipped"] = reason


@cache
def _fp8_class(original: type[nn.Module]) -> type[Float8Layer]:
    if original is nn.Linear:
        return Linear
    base: Any = fp8_base(original)
    bases = (original, Linear) if base is Linear else (base, original)
    return derive(original, bases, _blank_layer)


def _blank_layer(original: type) -> Float8Layer:
    return object.__new__(_fp8_class(original))
