"""Fuses a model's known transformer blocks in place, by a change of class."""

from functools import cache, wraps
from typing import Any, TypeVar

from torch import nn

from ottava.forwards import change_class, has_device_hook, has_own_forward
from ottava.fused.known import kind_of
from ottava.fused.modules import GatedMLP, Projections
from ottava.fused.rewiring import HALVES, group_of, rewired
from ottava.linear import Linear

Model = TypeVar("Model", bound=nn.Module)

_ORIGINAL = "_unfused_class"


def fuse(model: Model) -> Model:
    """Fuses each known block that has an FP8 layer, and returns the model. `convert` does this."""
    for block in _modules(model):
        original = vars(type(block)).get(_ORIGINAL, type(block))
        if kind_of(original) in HALVES:
            has_fp8 = any(isinstance(layer, Linear) for layer in block.modules())
            change_class(block, _fused_class(original) if has_fp8 else original)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, so that each FP8 layer runs on its own, and returns the model."""
    blocks = [block for block in _modules(model) if hasattr(type(block), _ORIGINAL)]
    for block in blocks:
        if _ORIGINAL not in vars(type(block)):
            raise ValueError(f"call unfuse before wrapping blocks, as in {type(block).__name__}")
    for block in blocks:
        change_class(block, vars(type(block))[_ORIGINAL])
    return model


def fusion_notes(model: nn.Module) -> dict[nn.Module, str]:
    """For each layer that belongs to a fused group: "fused", or why it now runs on its own."""
    groups = []
    for module in _modules(model):
        if isinstance(module, GatedMLP | Projections):
            groups.append(module.group())
        elif hasattr(type(module), _ORIGINAL) and (
            not has_own_forward(module) or has_device_hook(module)
        ):
            halves = HALVES.get(kind_of(getattr(type(module), _ORIGINAL)), ())
            groups += [group_of(getattr(module, name)) for _, name, _ in halves]
    return {
        layer: "fused" if obstacle is None else f"not fused: {obstacle}"
        for layers, obstacle in groups
        for layer in layers
    }


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return list(model.modules())


@cache
def _fused_class(original: Any) -> type[nn.Module]:
    """A subclass of the same name, which is how transformers and Accelerate find blocks."""

    @wraps(original.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return original.forward(rewired(block, original), *args, **kwargs)

    def reduce(block: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_block, (original,), block.__getstate__()

    members = {_ORIGINAL: original, "forward": forward, "__reduce_ex__": reduce}
    return type(original.__name__, (original,), members | {"__module__": __name__})


def _blank_block(original: Any) -> nn.Module:
    return object.__new__(_fused_class(original))
