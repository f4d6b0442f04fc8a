"""Checkpoints of a model and its optimizer, which load onto any number of ranks."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ottava._torch.dtensor import local_part, window
from ottava.distributed.checkpoint import optimizer_entries
from ottava.distributed.checkpoint.storage import Reader, on_every_rank, write
from ottava.distributed.optim.states import placed_like
from ottava.nn.layer import STATE_KEY

_SAMPLES = 32
_LOADING_ROUNDS = 32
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
    extra: Mapping[str, object] | None = None,
) -> None:
    """Writes a checkpoint, in place of the one at `path`. Every rank must call it.

    Args:
        path: a folder that all ranks can reach.
        model: whole, sharded, wrapped in DDP, or one stage of a pipeline. Stages must name their
            parameters as the whole model does.
        optimizer: ottava's or torch's, also inside a ZeroRedundancyOptimizer.
        extra: what `load` is to return, such as the step: anything that
            `torch.load(weights_only=True)` reads. Rank 0's is kept.

    Raises:
        OSError: on every rank, if one could not write. The previous checkpoint is then as it was.
    """
    flat: dict[str, object] = {}

    def collect() -> None:
        for key, value in model.state_dict(keep_vars=True).items():
            flat[f"model.{plain_name(model, key)}"] = value
        if optimizer is not None:
            flat.update(optimizer_entries.entries(optimizer, _names(model, optimizer)))

    on_every_rank(collect)
    if dist.is_initialized():
        _check_names(model)
    write(Path(path), flat, extra or {})


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Reads what `save` wrote on any mesh, and returns its `extra`.

    The files are read twice: first to check them, so that a refusal changes nothing, and then to
    load a few weights at a time.
    """
    reader = Reader(Path(path))
    live = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if not key.endswith(STATE_KEY) or f"model.{plain_name(model, key)}" in reader.entries
    }
    names = {key: f"model.{plain_name(model, key)}" for key in live}
    for key, value in live.items():
        reader.check_shape(names[key], value)
        reader.verify(names[key], value)
    if optimizer is not None:
        optimizer_entries.StoredOptimizer(reader, optimizer, _names(model, optimizer)).load()
    for keys in _rounds(live):
        model.load_state_dict(
            {key: placed_like(live[key], reader.read(names[key], live[key])) for key in keys},
            strict=False,
        )
    return reader.extra


def _rounds(live: Mapping[str, object]) -> Iterator[list[str]]:
    """The keys in runs of about equal size. A module's own entries stay together."""
    modules: dict[str, dict[str, int]] = {}
    for key, value in live.items():
        size = local_part(value).numel() if isinstance(value, Tensor) else 0
        modules.setdefault(key.rpartition(".")[0], {})[key] = size
    room = sum(sum(sizes.values()) for sizes in modules.values()) / _LOADING_ROUNDS
    run: dict[str, int] = {}
    # Children go first, since loading a layer's weights without its history clears that.
    for sizes in reversed(modules.values()):
        if run and sum(run.values()) + sum(sizes.values()) > room:
            yield list(run)
            run = {}
        run |= sizes
    yield list(run)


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
            sample = local.detach().flatten()[:: -(-local.numel() // _SAMPLES)]
            own[plain_name(model, name), window(parameter)[1]] = sample.float().tolist()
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
