"""Fuses a model's known transformer blocks in place, by a change of class."""

from functools import cache, wraps
from typing import TypeVar

from torch import nn

from ottava.fused.modules import GatedMLP, Projections
from ottava.fused.registry import Block, meaning_of
from ottava.fused.rewiring import group_of, rewired, sublayers_of
from ottava.nn.classes import change_class, derive, original_class
from ottava.nn.forwards import computes_as_its_class
from ottava.nn.linear import Linear

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Fuses each known block that has an FP8 layer, and returns the model. `convert` does this."""
    for block in _modules(model):
        original: type = original_class(block) or type(block)
        if isinstance(meaning_of(original), Block):
            has_fp8 = any(isinstance(layer, Linear) for layer in block.modules())
            change_class(block, _fused_class(original) if has_fp8 else original)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, so that each FP8 layer runs on its own, and returns the model."""
    blocks = {block: found for block in _modules(model) if (found := _unfused_class(block))}
    for block in blocks:
        if original_class(block) is None:
            raise ValueError(f"call unfuse before wrapping blocks, as in {type(block).__name__}")
    for block, original in blocks.items():
        change_class(block, original)
    return model


def fusion_notes(model: nn.Module) -> dict[nn.Module, str]:
    """For each layer that belongs to a fused group: "fused", or why it now runs on its own."""
    groups = []
    for module in _modules(model):
        if isinstance(module, GatedMLP | Projections):
            groups.append(module.group())
        elif (original := _unfused_class(module)) and computes_as_its_class(module):
            groups += [group_of(getattr(module, each.module)) for each in sublayers_of(original)]
    return {
        layer: "fused" if obstacle is None else f"not fused: {obstacle}"
        for layers, obstacle in groups
        for layer in layers
    }


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return list(model.modules())


def _unfused_class(module: nn.Module) -> type[nn.Module] | None:
    """The class that a fused block had before, or None for any other module."""
    return original_class(module, inherited=True) if hasattr(type(module), "_is_fused") else None


@cache
def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    @wraps(original.forward)
    def forward(block: nn.Module, *args: object, **kwargs: object) -> object:
        return original.forward(rewired(block, original), *args, **kwargs)

    return derive(original, (original,), _blank_block, forward=forward, _is_fused=True)


def _blank_block(original: type) -> nn.Module:
    return object.__new__(_fused_class(original))
