"""Optimizer state that fits any mesh.

Blocks of 8-bit moments are local to a shard, so state dicts hold the moments decoded, under
torch.optim.AdamW's names and placed as their parameter is. Loading onto the same shards gives the
same moments back, and loading onto others rounds them once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ottava._torch.dtensor import local_part, window, with_local_part
from ottava.optim import state


def first_element(parameter: DTensor) -> int:
    """This shard's offset in a numbering without overlap; for row shards, the whole tensor's."""
    sizes, offsets = window(parameter)
    shape = parameter.shape
    return sum(
        torch.Size(sizes[:axis]).numel() * offset * shape[axis + 1 :].numel()
        for axis, offset in enumerate(offsets)
    )


def placed_like(parameter: Tensor, local: Tensor) -> Tensor:
    """This rank's values for a parameter, as a DTensor if that is one. They stay on the host."""
    if not isinstance(parameter, DTensor):
        return local
    placed: Tensor = with_local_part(parameter, local)
    return placed.cpu()


def to_portable(held: state.State, parameter: Tensor) -> state.State:
    """Decodes a shard's state into moments under torch's names, placed as the parameter is."""
    local = local_part(parameter)
    decoded = state.to_torch(held, local.shape, local.device)
    moments = {
        name: placed_like(parameter, value) for name, value in decoded.items() if name != "step"
    }
    return moments | {"step": held["step"].to("cpu", copy=True)}


def to_local(saved: dict[str, Any], parameter: Tensor) -> dict[str, object]:
    """This rank's part of a saved state, which may be sharded or whole, ours or torch's."""
    if isinstance(parameter, DTensor) and "moments" in saved:
        whole = state.to_torch(saved, parameter.shape, torch.device("cpu"))
        saved = whole | {"step": saved["step"]}
    return {
        name: value if name == "step" else _own_part(value, parameter)
        for name, value in saved.items()
    }


def _own_part(value: Any, parameter: Tensor) -> object:
    is_sharded = isinstance(parameter, DTensor)
    if not (isinstance(value, Tensor) and (is_sharded or isinstance(value, DTensor))):
        return value
    if value.shape != parameter.shape:
        raise ValueError(
            f"it has moments of shape {tuple(value.shape)}, not {tuple(parameter.shape)}"
        )
    if isinstance(value, DTensor):
        if isinstance(parameter, DTensor) and _is_placed_alike(value, parameter):
            return value.to_local()
        on_mesh: Any = value.to(value.device_mesh.device_type)
        value = on_mesh.full_tensor()
    if not isinstance(parameter, DTensor):
        return value
    sizes, offsets = window(parameter)
    return value[tuple(slice(at, at + size) for size, at in zip(sizes, offsets, strict=True))]


def _is_placed_alike(a: DTensor, b: DTensor) -> bool:
    return a.device_mesh == b.device_mesh and a.placements == b.placements
