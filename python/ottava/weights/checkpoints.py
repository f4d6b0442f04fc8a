"""State dicts hold ordinary tensors, and loading one keeps each weight's mode."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ottava._dtensor import with_local_part
from ottava.weights.packed import Packed
from ottava.weights.store import Store
from ottava.weights.tensor import Float8Weight, wrap

_snapshots: weakref.WeakKeyDictionary[Store, Callable[[], Tensor | None]] = (
    weakref.WeakKeyDictionary()
)


def after_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, parameter in module._parameters.items():
        value: Any = state.get(prefix + name)
        if value is parameter:  # keep_vars asks for the Parameter itself
            continue
        if isinstance(value, Float8Weight):
            packed = isinstance(value.store, Packed)
            state[prefix + name] = _snapshot(value, state) if packed else value.export()
        elif isinstance(shard := _shard_of(value), Float8Weight):
            state[prefix + name] = with_local_part(value, shard.export())


def _shard_of(value: Any) -> Tensor | None:
    """The local part of a DTensor."""
    return getattr(value, "_local_tensor", None)


def _snapshot(weight: Float8Weight, state: dict[str, Any]) -> Tensor:
    """On the host, where it takes no room from training. Tied weights share one."""
    last = _snapshots.get(weight.store, lambda: None)() if weight.is_whole else None
    if last is not None and any(value is last for value in state.values()):
        return last.detach()
    values = weight.export().to("meta" if weight.is_meta else "cpu").detach()
    if weight.is_whole:
        _snapshots[weight.store] = weakref.ref(values)
    return values


def before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    assign = metadata.get("assign_to_params_buffers", False)
    for name, weight in module._parameters.items():
        value = state.get(prefix + name)
        shard, loaded_shard = _shard_of(weight), _shard_of(value)
        if assign and isinstance(shard, Float8Weight) and loaded_shard is not None:
            state[prefix + name] = with_local_part(value, shard.holding(loaded_shard))
        if not isinstance(weight, Float8Weight) or not isinstance(value, Tensor):
            continue
        if value.shape != weight.shape:  # torch reports it
            continue
        if isinstance(weight.store, Packed):
            state[prefix + name] = _packed_like(weight, weight.store, value, assign)
        elif assign:
            state[prefix + name] = weight.holding(value)


def _packed_like(weight: Float8Weight, store: Packed, value: Tensor, assign: bool) -> Tensor:
    one_byte = not store.has_remainder and not weight.requires_grad
    if not assign and not one_byte:
        return value
    if not weight.is_meta:
        value = value.to(weight.device)
    # A snapshot is fp32 whatever its weight's dtype, so that is no dtype to take on.
    dtype = weight.dtype if value.dtype == torch.float32 else value.dtype
    loaded = wrap(value, store.mode, store.layout.recipe, store.layout.transposed, dtype)
    if one_byte and isinstance(loaded.store, Packed):
        loaded.store.drop_remainder()
    return loaded
