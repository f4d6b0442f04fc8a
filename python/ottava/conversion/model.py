"""convert: a model's layers become FP8 layers in place, by a change of class."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from ottava._interrupts import Uninterrupted
from ottava.conversion.break_even import TOO_SMALL
from ottava.conversion.holding import check_weights, hold_weights
from ottava.conversion.layers import to_fp8, to_high_precision
from ottava.conversion.selection import EXCLUDED, Filter, is_excluded, select
from ottava.fused import fuse
from ottava.nn import delayed
from ottava.nn.checks import require_module
from ottava.nn.layer import Float8Layer
from ottava.recipe import DEFAULT_RECIPE, Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: str | Recipe | None = None,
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
        recipe: one of `ottava.RECIPES`, or an `ottava.Recipe`. Without it, a layer that is in FP8
            keeps its own, and the others get the default.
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
    asked = as_recipe(DEFAULT_RECIPE if recipe is None else recipe)
    reasons = select(model, exclude, filter, exclude_small)
    chosen: dict[Recipe, list[nn.Module]] = {asked: []}
    left_out: dict[nn.Module, str] = {}
    for layer, reason in reasons.items():
        if reason is None:
            own = _own_recipe(layer) if recipe is None else None
            chosen.setdefault(own or asked, []).append(layer)
        elif reason in (EXCLUDED, TOO_SMALL) or not isinstance(layer, Float8Layer):
            left_out[layer] = reason
    for each, layers in chosen.items():
        check_weights(model, layers, weights, each)
    if not any(chosen.values()) and not any(map(_own_recipe, left_out)):
        _warn_of_no_layer(model, reasons)

    with Uninterrupted():
        for layer, reason in left_out.items():
            to_high_precision(layer, reason)
        for each, layers in chosen.items():
            for layer in layers:
                to_fp8(layer, each)
        _avoid_fast_paths(model)
        if any(each.is_delayed for each in chosen):
            delayed.watch(model)
    for each, layers in chosen.items():  # the slow part, which Ctrl-C can end between weights
        hold_weights(model, layers, weights, each)
    with Uninterrupted():
        fuse(model)
    return model


def _own_recipe(layer: nn.Module) -> Recipe | None:
    return layer.recipe if isinstance(layer, Float8Layer) and not is_excluded(layer) else None


def _warn_of_no_layer(model: nn.Module, reasons: dict[nn.Module, str | None]) -> None:
    counts = "; ".join(f"{reason}: {count}" for reason, count in Counter(reasons.values()).items())
    warnings.warn(
        f"ottava.convert found no layer to convert in this {type(model).__name__} "
        f"({counts or 'it has no nn.Linear, Conv1D or experts'})",
        stacklevel=3,
    )


def _avoid_fast_paths(model: nn.Module) -> None:
    """Turns off nn.TransformerEncoderLayer's fast path, which would bypass its FP8 layers."""
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            # Only the fast path reads this number, and zero turns that path off.
            usual = vars(block).pop("_fp8_activation", block.activation_relu_or_gelu)
            block.activation_relu_or_gelu = usual
            if any(isinstance(layer, Float8Layer) for layer in block.children()):
                vars(block).update(_fp8_activation=usual, activation_relu_or_gelu=0)
