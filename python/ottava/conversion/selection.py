"""Which of a model's layers run in FP8, and why the others do not."""

from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.modules import own_parameters
from ottava.conversion import adapters
from ottava.conversion.break_even import TOO_SMALL, too_small
from ottava.nn.foreign import describe, is_foreign
from ottava.nn.forwards import computes_as_its_class
from ottava.nn.layer import Float8Layer
from ottava.recipe import Recipe

Filter = Callable[[nn.Module, str], bool]

EXCLUDED = "excluded"
FILTERED = "not selected by filter"

# What an excluded layer runs if it has no class but its FP8 one, as a GroupedLinear.
HIGH_PRECISION = Recipe(None, None, None, high_precision_weight_grad=True)


def is_excluded(layer: Float8Layer) -> bool:
    """Whether convert excluded this layer by giving it `HIGH_PRECISION`, and it still has that."""
    return "_fp8_skipped" in vars(layer) and layer.recipe == HIGH_PRECISION


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """The parameters of a candidate that FP8 GEMMs read, whether it is converted or not."""
    if isinstance(layer, Float8Layer):
        return layer.weight_names
    return adapters.stacked_weights(layer) or ("weight",)


def weight_shape(layer: nn.Module) -> tuple[int, ...]:
    """The shape of a candidate's first weight, as that is stored."""
    if isinstance(layer, nn.Linear):  # whose weight may be lazy or parametrised
        return layer.out_features, layer.in_features
    return tuple(getattr(layer, weight_names(layer)[0]).shape)


def small_layers(model: nn.Module, in_fp8: Container[nn.Module]) -> set[nn.Module]:
    """The candidates that are too small for FP8 to make them faster on a GPU."""
    return too_small(model, {layer: weight_shape(layer) for layer in candidates(model)}, in_fp8)


def candidates(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each linear layer and each module of experts, with every name that it goes by."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        is_convertible = adapters.adapter_for(type(module)) or isinstance(module, Float8Layer)
        if is_convertible or adapters.stacked_weights(module):
            names.setdefault(module, []).append(name)
    return names


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that cannot run in FP8 with their meaning kept, and why."""
    found = {layer: reason for layer in candidates(model) if (reason := _obstacle(layer))}
    return found | dict(adapters.find_all(adapters.uncalled_finders, model))


def _obstacle(layer: nn.Module) -> str | None:
    for weight in map(own_parameters(layer).get, weight_names(layer)):
        if weight is not None and is_foreign(weight):
            return f"holds {describe(weight)}"
    if isinstance(layer, Float8Layer):
        return None
    for obstacle in adapters.layer_obstacles:
        if reason := obstacle(layer):
            return reason
    if not _has_usual_forward(layer):
        return "has its own forward"
    if parametrize.is_parametrized(layer):
        return "has a parametrised weight or bias"
    if isinstance(layer, LazyModuleMixin):
        return "is lazy, and has not run yet"
    for name in weight_names(layer):
        weight = getattr(layer, name)
        if weight.dtype not in FLOAT_DTYPES:
            return f"has a {weight.dtype} weight"
        if weight.layout != torch.strided:
            return f"has a {weight.layout} weight"
    return None


def _has_usual_forward(layer: nn.Module) -> bool:
    adapter = adapters.adapter_for(type(layer))
    return (
        adapter is not None
        and adapter.has_usual_forward(type(layer))
        and computes_as_its_class(layer)
    )


def _sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    parts = adapters.find_all(adapters.sensitive_finders, model)
    return {layer: reason for part, reason in parts for layer in part.modules()}


def select(
    model: nn.Module, exclude: str | Iterable[str], filter: Filter | None, exclude_small: bool
) -> dict[nn.Module, str | None]:
    """For each candidate, why it stays in high precision, or None. Changes nothing."""
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (module, name), not {filter!r}")
    if exclude_small not in (False, True):
        raise TypeError(f"exclude_small must be True or False, not {exclude_small!r}")
    excluded = _excluded(model, [exclude] if isinstance(exclude, str) else exclude)
    blocked = obstacles(model)
    sensitive = _sensitive_layers(model) if filter is None else {}

    def reason(layer: nn.Module, names: list[str]) -> str | None:
        if layer in excluded:
            return EXCLUDED
        if filter is not None and not all(filter(layer, name) for name in names):
            return FILTERED
        return blocked.get(layer) or sensitive.get(layer)

    reasons = {layer: reason(layer, names) for layer, names in candidates(model).items()}
    if exclude_small:
        in_fp8 = {
            layer
            for layer, why in reasons.items()
            if why is None or (isinstance(layer, Float8Layer) and why != EXCLUDED)
        }
        small = small_layers(model, in_fp8) & in_fp8
        reasons |= {layer: TOO_SMALL for layer in small if reasons[layer] != FILTERED}
    return reasons


def _excluded(model: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude takes globs over module names, not {pattern!r}")
        matches = [name for name in modules if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            nested = any(fnmatchcase(name, f"*.{pattern}") for name in modules)
            hint = f"; did you mean '*.{pattern}'?" if nested else ""
            raise ValueError(f"exclude pattern {pattern!r} matches no module{hint}")
        for name in matches:
            excluded.update(modules[name].modules())
    return excluded
