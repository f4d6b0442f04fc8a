"""State dicts hold every bit of a weight, and loading one keeps each weight's mode."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ottava._torch.dtensor import is_dtensor_type, local_part, with_local_part
from ottava._torch.modules import own_parameters
from ottava.weights import chain
from ottava.weights.packed import Packed
from ottava.weights.state_values import StateValues
from ottava.weights.store import Store
from ottava.weights.tensor import Float8Weight

# For a store that `assign=True` has replaced: which memory it was given, and its successor.
_successors: weakref.WeakKeyDictionary[Store, tuple[object, Store]] = weakref.WeakKeyDictionary()


def after_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    chain.end()  # a resumed run would not have the last write's unrounded values
    for name, parameter in own_parameters(module).items():
        value: Any = state.get(prefix + name)
        if value is parameter:  # keep_vars asks for the Parameter itself
            continue
        if isinstance(value, Float8Weight):
            state[prefix + name] = _saved(value)
        elif isinstance(shard := _shard_of(value), Float8Weight):
            state[prefix + name] = with_local_part(value, _saved(shard))


def _saved(weight: Float8Weight) -> Tensor:
    if isinstance(weight.store, Packed):
        return StateValues(weight.store, torch.float32, weight.geometry)
    return weight.export()


def _shard_of(value: Any) -> Tensor | None:
    """A DTensor's shard, or None for any other value."""
    return local_part(value) if is_dtensor_type(type(value)) else None


def before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, object], *_: object
) -> None:
    if not metadata.get("assign_to_params_buffers", False):
        return
    for name, weight in own_parameters(module).items():
        value = state.get(prefix + name)
        shard, loaded_shard = _shard_of(weight), _shard_of(value)
        if isinstance(shard, Float8Weight) and loaded_shard is not None:
            state[prefix + name] = with_local_part(value, _held_like(shard, loaded_shard))
        elif isinstance(weight, Float8Weight) and isinstance(value, Tensor):  # noqa: SIM102
            if value.shape == weight.shape:  # torch reports any other
                state[prefix + name] = _held_like(weight, value)


def _held_like(weight: Float8Weight, value: Tensor) -> Tensor:
    if not isinstance(weight.store, Packed):
        return weight.holding(value)
    # A packed weight is saved in fp32 whatever its dtype, so that is no dtype to take on.
    dtype = weight.dtype if value.dtype == torch.float32 else value.dtype
    held = weight.holding(value if weight.is_meta else value.to(weight.device), dtype)
    if isinstance(value, Float8Weight):
        return held
    # Tied weights stay tied by sharing memory, which for packed ones is a store.
    source = value.data_ptr(), value.stride(), value.dtype
    known, store = _successors.setdefault(weight.store, (source, held.store))
    return Float8Weight(store, dtype) if known == source else held
