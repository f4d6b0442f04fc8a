"""Checkpoints of a model and its optimizer, which load onto any number of ranks."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ottava._dtensor import local_part
from ottava.distributed.optimizer import inner_optimizer
from ottava.distributed.states import to_portable, window
from ottava.distributed.storage import Reader, write
from ottava.layer import STATE_KEY
from ottava.optim import AdamW

_SAMPLES = 32
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(model: nn.Module, key: str) -> str:
    """A state-dict key as it would be without DDP, torch.compile and checkpoint wrappers."""
    key = _WRAPPERS.sub("", key)
    is_ddp = isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel)
    return key.removeprefix("module.") if is_ddp else key


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint, in place of the one at `path`. Every rank must call it.

    Args:
        path: a folder that all ranks can reach.
        model: whole, sharded, wrapped in DDP, or one stage of a pipeline. Stages must name their
            parameters as the whole model does.
        optimizer: ottava's or torch's, also inside a ZeroRedundancyOptimizer.
        extra: what `load` is to return, such as the step: anything that
            `torch.load(weights_only=True)` reads. Rank 0's is kept.
    """
    flat: dict[str, Any] = {
        f"model.{plain_name(model, key)}": value for key, value in model.state_dict().items()
    }
    if dist.is_initialized():
        _check_names(model)
    if optimizer is not None:
        flat |= _optimizer_entries(model, optimizer)
    write(Path(path), flat, extra or {})


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Reads what `save` wrote on any mesh, and returns its `extra`."""
    reader = Reader(Path(path))
    weights = {
        key: value
        for key, value in model.state_dict().items()
        if not key.endswith(STATE_KEY) or f"model.{plain_name(model, key)}" in reader.stored
    }
    names = {key: f"model.{plain_name(model, key)}" for key in weights}
    reader.check({names[key]: value for key, value in weights.items()})
    # Everything is read onto the host first, so that a refusal changes nothing.
    flat = reader.read({names[key]: reader.blank(names[key], weights[key]) for key in weights})
    if optimizer is not None:
        _load_optimizer(reader, model, optimizer)
    model.load_state_dict({key: flat[name] for key, name in names.items()})
    return reader.extra


def read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `load` would return."""
    return Reader(Path(path)).extra


@torch.no_grad()
def _check_names(model: nn.Module) -> None:
    """One rank's copy of each entry is stored, so a name must mean one weight on all ranks.

    Replicas may have drifted a little, so only matrices that are nothing alike are refused.
    """
    own: dict[tuple[str, tuple[int, ...]], list[float]] = {}
    for name, parameter in model.named_parameters():
        local = local_part(parameter)
        if local.ndim > 1 and local.numel():
            corner = window(parameter)[1] if isinstance(parameter, DTensor) else ()
            sample = local.detach().flatten()[:: -(-local.numel() // _SAMPLES)]
            own[plain_name(model, name), tuple(corner)] = sample.float().tolist()
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    first: dict[object, list[float]] = {}
    for rank, samples in enumerate(ranks):
        for key, values in samples.items():
            other = first.setdefault(key, values)
            if len(other) != len(values) or math.dist(other, values) > math.hypot(*other) / 2:
                raise ValueError(
                    f"{key[0]} is another weight on rank {rank} than on an earlier rank, and a "
                    "checkpoint would keep only one: give each stage's layers names of their own"
                )


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    # The state dict makes FSDP2 put the shards, which the optimizer holds, back on the modules.
    named = model.state_dict(keep_vars=True)
    names = {value: plain_name(model, key) for key, value in reversed(named.items())}
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer has a parameter that is not the model's")
    return names


def _optimizer_entries(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """By parameter name, which means the same on every stage and under any partition."""
    names, inner = _names(model, optimizer), inner_optimizer(optimizer)
    flat: dict[str, Any] = {}
    saved = inner.state_dict()
    for outer, group, saved_group in zip(
        optimizer.param_groups, inner.param_groups, saved["param_groups"], strict=True
    ):
        options = {
            k: v for k, v in (saved_group | outer).items() if k not in ("params", "param_names")
        }
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            held = saved["state"].get(index, {})
            if isinstance(inner, AdamW) and "moments" in held:
                held = to_portable(held, parameter)
            flat[f"options.{names[parameter]}"] = tuple(
                (k, v.item() if isinstance(v, np.generic) else v) for k, v in options.items()
            )
            flat |= {f"state.{names[parameter]}.{key}": value for key, value in held.items()}
    return flat


def _load_optimizer(reader: Reader, model: nn.Module, optimizer: Optimizer) -> None:
    names, inner = _names(model, optimizer), inner_optimizer(optimizer)
    keys: dict[str, list[str]] = {}
    for key in reader.stored:
        keys.setdefault(key.rpartition(".")[0], []).append(key)
    parameters = [parameter for group in inner.param_groups for parameter in group["params"]]
    own_keys = [keys.get(f"state.{names[parameter]}", []) for parameter in parameters]
    flat = {
        key: reader.blank(key, parameter)
        for parameter, entries in zip(parameters, own_keys, strict=True)
        for key in entries
    }
    option_keys = [[f"options.{names[p]}" for p in g["params"]] for g in optimizer.param_groups]
    flat = reader.read(flat | {key: None for group in option_keys for key in group})

    indices = iter(range(len(parameters)))
    groups = [
        group
        | dict(flat[group_keys[0]] if group_keys else ())
        | {"params": [next(indices) for _ in group["params"]]}
        for group, group_keys in zip(inner.param_groups, option_keys, strict=True)
    ]
    states = {
        index: {key.rpartition(".")[2]: flat[key] for key in entries}
        for index, entries in enumerate(own_keys)
        if entries
    }
    inner.load_state_dict({"state": states, "param_groups": groups})
    for outer, group in zip(optimizer.param_groups, inner.param_groups, strict=True):
        outer.update({key: value for key, value in group.items() if key != "params"})
