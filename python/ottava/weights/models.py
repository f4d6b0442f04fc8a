"""The `weights` argument of convert."""

from collections.abc import Iterable

from torch import nn

from ottava.layer import Float8Layer
from ottava.recipe import Recipe
from ottava.selection import weight_names
from ottava.weights.modes import check_holdable, check_mode, hold, mode_of
from ottava.weights.owners import guard_moves, guard_state_dicts


def check_weights(layers: Iterable[nn.Module], mode: str, recipe: Recipe) -> None:
    """Refuses what `hold_weights` could not do, before any layer changes."""
    check_mode(mode, recipe)
    for layer in layers:
        for name in weight_names(layer):
            check_holdable(getattr(layer, name), mode, f"the {name} of {layer}")


def hold_weights(model: nn.Module, layers: Iterable[nn.Module], mode: str, recipe: Recipe) -> None:
    """Puts the weights of `layers` in `mode`, and makes plain any that no FP8 layer uses."""
    for layer in layers:
        if isinstance(layer, Float8Layer):
            for weight in layer.weights():
                hold(weight, mode, recipe, layer.is_transposed)
    fp8_layers = (layer for layer in model.modules() if isinstance(layer, Float8Layer))
    used = {id(weight) for layer in fp8_layers for weight in layer.weights()}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if mode_of(weight) == "plain":
                continue
            if id(weight) in used:
                guard_state_dicts(module)
                if not isinstance(module, Float8Layer):
                    guard_moves(module)
            elif "_fp8_skipped" in vars(module):
                hold(weight, "plain", recipe)
