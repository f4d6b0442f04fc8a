"""Checkpoints that survive a kill, and load onto any number of ranks.

A checkpoint is a folder with one torch.distributed.checkpoint in a numbered subfolder. A save
writes the next number and then removes the others; it counts from when its metadata is in place.
"""

import os
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ottava.distributed.optimizer import inner_optimizer
from ottava.distributed.states import placed_like, to_portable
from ottava.layer import STATE_KEY
from ottava.optim import AdamW

VERSION = 1

_GENERATION = re.compile(r"save-(\d+)")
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
        model: whole, sharded, wrapped in DDP, or one stage of a pipeline.
        optimizer: ottava's or torch's, also inside a ZeroRedundancyOptimizer.
        extra: what `load` is to return, such as the step. Rank 0's is kept.
    """
    flat: dict[str, Any] = {
        f"model.{plain_name(model, key)}": value for key, value in model.state_dict().items()
    }
    if optimizer is not None:
        flat |= _optimizer_entries(model, optimizer)
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    if is_first:
        flat |= {"version": VERSION, "extra": tuple((extra or {}).items())}

    root = Path(path)
    root.mkdir(parents=True, exist_ok=True)
    older = _generations(root)
    number = [max(older, default=0) + 1]
    if dist.is_initialized():
        dist.broadcast_object_list(number)
    with _alone_on_purpose():
        dcp.save(flat, checkpoint_id=root / f"save-{number[0]}")
    if is_first:
        for folder in older.values():
            shutil.rmtree(folder)
    if dist.is_initialized():
        dist.broadcast_object_list(number)  # so that no rank looks at a folder that is going


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Reads what `save` wrote on any mesh, and returns its `extra`.

    The format holds pickles, so load only checkpoints that you trust.
    """
    reader = _Reader(Path(path))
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
    return _Reader(Path(path)).extra


@contextmanager
def _alone_on_purpose() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _generations(root: Path) -> dict[int, Path]:
    matches = ((_GENERATION.fullmatch(entry.name), entry) for entry in root.iterdir())
    return {int(match[1]): entry for match, entry in matches if match and entry.is_dir()}


class _Reader:
    def __init__(self, root: Path) -> None:
        generations = _generations(root) if root.is_dir() else {}
        complete = [n for n, folder in generations.items() if (folder / ".metadata").is_file()]
        if not complete:
            raise FileNotFoundError(f"{root} holds no complete checkpoint")
        self.folder = generations[max(complete)]
        try:
            self.stored = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"the checkpoint in {self.folder} is damaged") from error
        header = self.read({"version": None, "extra": None})
        if header["version"] > VERSION:
            raise ValueError(f"{root} has version {header['version']}, and needs a newer ottava")
        self.extra = dict(header["extra"])

    def check(self, flat: Mapping[str, Any]) -> None:
        for key, value in flat.items():
            if key not in self.stored:
                raise ValueError(f"the checkpoint in {self.folder} has no {key}")
            stored = self.stored[key]
            if isinstance(stored, TensorStorageMetadata) and stored.size != value.shape:
                raise ValueError(
                    f"the checkpoint in {self.folder} has {key} of shape {tuple(stored.size)}, "
                    f"not {tuple(value.shape)}"
                )

    def read(self, flat: dict[str, Any]) -> dict[str, Any]:
        """Fills in the values. Each rank reads for itself, so a refusal leaves none waiting."""
        self.check(flat)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with _alone_on_purpose():
                dcp.load(flat, checkpoint_id=self.folder, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise ValueError(f"the checkpoint in {self.folder} is damaged") from error
        return dict(planner.state_dict)

    def blank(self, key: str, parameter: Tensor) -> Any:
        """Somewhere to read a parameter, or an entry of its state."""
        stored = self.stored[key]
        if not isinstance(stored, TensorStorageMetadata):
            return None
        dtype = stored.properties.dtype
        if stored.size != parameter.shape or not stored.size:
            return torch.empty(stored.size, dtype=dtype, device="cpu")
        shape = getattr(parameter, "_local_tensor", parameter).shape
        return placed_like(parameter, torch.empty(shape, dtype=dtype, device="cpu"))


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
            flat[f"options.{names[parameter]}"] = tuple(options.items())
            flat |= {f"state.{names[parameter]}.{key}": value for key, value in held.items()}
    return flat


def _load_optimizer(reader: _Reader, model: nn.Module, optimizer: Optimizer) -> None:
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
