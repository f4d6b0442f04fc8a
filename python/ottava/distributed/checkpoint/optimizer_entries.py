"""An optimizer's entries in a checkpoint.

They go by parameter name, which means the same on every stage and under any partition:

    options.NAME        the options of its group
    state.NAME.KEY      one value of its state, placed as the parameter is
    shard.NAME.WINDOW   the whole state of one shard under ottava's AdamW, as that holds it
    others              what `optimizer.state` has under keys that are no parameters

A shard's state loads unchanged onto the same shard. For any other it is decoded first.
"""

import json
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ottava._torch.dtensor import local_part, window
from ottava._torch.optimizers import inner_optimizer
from ottava.distributed.checkpoint.index import Window
from ottava.distributed.checkpoint.storage import Reader, overlap
from ottava.distributed.optim.states import placed_like
from ottava.optim import AdamW, state
from ottava.optim.options import Group


def entries(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, object]:
    """The entries to save. They hold the live tensors, so nothing is copied before writing."""
    inner = inner_optimizer(optimizer)
    flat: dict[str, object] = {}
    is_ours = isinstance(inner, AdamW)
    saved = inner.local_state_dict() if isinstance(inner, AdamW) else inner.state_dict()
    for outer, group, saved_group in zip(
        optimizer.param_groups, inner.param_groups, saved["param_groups"], strict=True
    ):
        options = tuple(
            (key, value.item() if isinstance(value, np.generic) else value)
            for key, value in (saved_group | outer).items()
            if key not in ("params", "param_names")
        )
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            name, shard = names[parameter], {}
            flat[f"options.{name}"] = options
            for key, value in saved["state"].get(index, {}).items():
                if not is_ours or isinstance(value, DTensor):
                    flat[f"state.{name}.{key}"] = value
                elif value is not None:
                    shard[key] = value
            if shard:
                flat[f"shard.{name}.{json.dumps(window(parameter))}"] = shard
    if others := {key: held for key, held in inner.state.items() if not isinstance(key, Tensor)}:
        flat["others"] = others
    return flat


class StoredOptimizer:
    """What a checkpoint has for an optimizer. Making one checks it all, and changes nothing."""

    def __init__(self, reader: Reader, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        self._reader, self._optimizer, self._names = reader, optimizer, names
        self._inner = inner = inner_optimizer(optimizer)
        self._keys: dict[str, dict[str, str]] = {}
        for key in reader.entries:
            prefix, _, last = key.rpartition(".")
            self._keys.setdefault(prefix, {})[last] = key

        self._others = reader.read("others") if "others" in reader.entries else {}
        self._groups, indices = [], count()
        for outer, group in zip(optimizer.param_groups, inner.param_groups, strict=True):
            options = [reader.read(f"options.{names[p]}") for p in outer["params"]]
            loaded = group | dict(options[0] if options else ())
            for parameter in group["params"]:
                self._verify(parameter, loaded)
            self._groups.append(loaded | {"params": [next(indices) for _ in group["params"]]})

    def load(self) -> None:
        """Loads one parameter's state at a time, so that the whole state never exists twice."""
        inner = self._inner
        parameters = [parameter for group in inner.param_groups for parameter in group["params"]]
        if isinstance(inner, AdamW):
            inner.load_state_dict({"state": {}, "param_groups": self._groups})
            for group in inner.param_groups:
                for parameter in group["params"]:
                    inner.load_local_state(parameter, group, self._local_state(parameter))
        else:
            inner.state.clear()
            states = enumerate(map(self._placed_state, parameters))
            loaded = {index: held for index, held in states if held}
            inner.load_state_dict({"state": loaded, "param_groups": self._groups})
        inner.state.update(self._others)
        for outer, group in zip(self._optimizer.param_groups, inner.param_groups, strict=True):
            outer.update({key: value for key, value in group.items() if key != "params"})

    def _values(self, parameter: Tensor) -> dict[str, str]:
        return self._keys.get(f"state.{self._names[parameter]}", {})

    def _shards(self, parameter: Tensor) -> dict[Window, str]:
        """The keys of the stored shards that overlap this rank's shard."""
        prefix, wanted = f"shard.{self._names[parameter]}", window(parameter)
        stored: dict[Any, str] = {
            tuple(map(tuple, json.loads(text))): key
            for text, key in self._keys.get(prefix, {}).items()
        }
        if not stored:
            return {}
        # An empty shard overlaps none, and still needs the step.
        needed = self._reader.covering(prefix, stored, wanted) or list(stored)[:1]
        return {each: stored[each] for each in needed}

    def _verify(self, parameter: Tensor, group: Group) -> None:
        shards = self._shards(parameter)
        if isinstance(self._inner, AdamW) and not shards:  # another optimizer may have saved it
            self._inner.check_local_state(parameter, group, self._local_state(parameter))
            return
        for key in shards.values():
            self._reader.verify(key)
        for key in self._values(parameter).values():
            self._reader.verify(key, parameter)

    def _local_state(self, parameter: Tensor) -> dict[str, Any]:
        """Reads this rank's part of a parameter's state to the host, as the optimizer takes it."""
        reader, shards, wanted = self._reader, self._shards(parameter), window(parameter)
        held = {name: reader.read(key, parameter) for name, key in self._values(parameter).items()}
        if isinstance(self._inner, AdamW) and wanted in shards:
            return held | dict(reader.read(shards[wanted]))
        for place, key in shards.items():
            _paste(held, wanted, _decoded(reader.read(key), place), place)
        return held

    def _placed_state(self, parameter: Tensor) -> dict[str, Any]:
        held, local = self._local_state(parameter), local_part(parameter)
        # torch's own load_state_dict would cast the moments too, but all at once.
        is_cast = type(self._inner).load_state_dict is Optimizer.load_state_dict
        for name, value in held.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == local.shape:
                held[name] = placed_like(parameter, value.to(local.dtype) if is_cast else value)
        return held


def _decoded(shard: dict[str, Any], place: Window) -> dict[str, Any]:
    if "moments" not in shard:
        return shard
    others = {key: value for key, value in shard.items() if key not in ("moments", "layout")}
    rows = state.decode(shard, torch.Size(place[0]), torch.device("cpu"))
    moments = zip(state.TORCH_MOMENTS, (row.view(place[0]) for row in rows), strict=False)
    return others | dict(moments) | {"step": shard["step"].float()}


def _paste(held: dict[str, Any], wanted: Window, shard: dict[str, Any], place: Window) -> None:
    """Copies what a stored shard's decoded state has of the wanted window."""
    for name, value in shard.items():
        if place == wanted or not isinstance(value, Tensor) or value.shape != place[0]:
            held[name] = value
            continue
        if name not in held:
            held[name] = value.new_empty(wanted[0])
        held[name][overlap(wanted, place)] = value[overlap(place, wanted)]
