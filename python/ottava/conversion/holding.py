"""The `weights` argument of convert: how a model's FP8 layers hold their weights."""

from collections.abc import Iterable, Sequence
from functools import cache

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ottava._torch.compiler import setup_code
from ottava.conversion.selection import weight_names
from ottava.nn.layer import Float8Layer
from ottava.recipe import Recipe
from ottava.weights.modes import check_holdable, check_mode, hold, mode_of, refit, share
from ottava.weights.owners import guard_moves, guard_state_dicts
from ottava.weights.tensor import Float8Weight


def check_weights(
    model: nn.Module, layers: Iterable[nn.Module], mode: str | None, recipe: Recipe
) -> None:
    """Refuses what `hold_weights` could not do, before any layer changes."""
    if mode is not None:
        check_mode(mode, recipe)
    wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
    reduced = {id(p) for wrapper in wrappers for p in wrapper.parameters() if p.requires_grad}
    for layer in layers:
        for name in weight_names(layer):
            weight = getattr(layer, name)
            now = mode_of(weight)
            check_mode(mode or now, recipe)
            check_holdable(weight, mode or now, f"the {name} of {layer}")
            if id(weight) in reduced and (now == "plain") != ((mode or now) == "plain"):
                raise ValueError(
                    f"DistributedDataParallel would no longer see the gradients of {layer}: "
                    "choose weights= before wrapping the model"
                )


@setup_code
def hold_weights(
    model: nn.Module, layers: Sequence[nn.Module], mode: str | None, recipe: Recipe
) -> None:
    """Puts the weights of `layers` in `mode`, if any, and makes plain those of no FP8 layer."""
    chosen = _weights_of(layers)
    if mode not in (None, "plain"):  # first, so that running out of memory leaves a sound model
        _watch_for_owners()
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if id(weight) in chosen:
                    _guard(module, weight)
    for each, transposed in chosen.values():
        if mode is None:
            refit(each, recipe, transposed)
        else:
            hold(each, mode, recipe, transposed)
    for layer in layers:
        if isinstance(layer, Float8Layer):
            layer.review_again()
            if mode in (None, "plain"):  # `hold` reviewed the others, and compiled code cannot
                layer.review_dither()
    used = _weights_of(model.modules())
    for module in model.modules():
        if "_fp8_skipped" in vars(module):
            for weight in module.parameters(recurse=False):
                if id(weight) not in used:
                    hold(weight, "plain", recipe)


def _weights_of(layers: Iterable[nn.Module]) -> dict[int, tuple[Tensor, bool]]:
    """Each weight of the FP8 layers by its identity, and whether it is stored transposed."""
    return {
        id(weight): (weight, layer.is_transposed)
        for layer in layers
        if isinstance(layer, Float8Layer)
        for weight in layer.weights()
    }


def _guard(owner: nn.Module, weight: Tensor) -> None:
    guard_state_dicts(owner)
    if not isinstance(owner, Float8Layer):
        guard_moves(owner)
        share(weight)


@cache
def _watch_for_owners() -> None:
    """Guards the owners that a weight gets after convert, by being tied or parametrised."""

    def after_registration(owner: nn.Module, name: str, weight: Tensor | None) -> None:
        if isinstance(weight, Float8Weight):
            _guard(owner, weight)

    register_module_parameter_registration_hook(after_registration)
