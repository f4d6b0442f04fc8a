"""Lays out a `state_dict`, and checks ours or torch.optim.AdamW's before anything is loaded."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._torch.dispatch import tree_map_only
from ottava._torch.dtensor import local_part
from ottava.optim.options import OWN_OPTIONS, TORCH_OPTIONS, Group, check_group
from ottava.optim.state import KEYS, check_version, is_blank

_REQUIRED = ("params", "lr", "betas", "eps", "weight_decay")


def _merged_group(index: int, group: Group, saved: Any) -> Group:
    missing = [key for key in _REQUIRED if not isinstance(saved, Mapping) or key not in saved]
    if missing:
        raise ValueError(f"group {index} lacks {', '.join(missing)}")
    keys = saved["params"]
    if not isinstance(keys, list | tuple) or not all(isinstance(key, int | str) for key in keys):
        raise ValueError(f"the 'params' of group {index} is not a list of indices or names")
    if len(keys) != len(group["params"]):
        raise ValueError(
            f"group {index} has {len(keys)} parameters, "
            f"and this optimizer's has {len(group['params'])}"
        )
    # Other names are no fault, since wrappers add prefixes. The same names in another order are.
    names, saved_names = group.get("param_names", []), saved.get("param_names", [])
    renamed = isinstance(saved_names, list) and names != saved_names
    if renamed and sorted(names) == sorted(map(str, saved_names)):
        raise ValueError(f"group {index} lists this optimizer's parameters in another order")
    check_group(group | {key: value for key, value in saved.items() if key not in OWN_OPTIONS})
    ignored = ("params", "skipped_steps", *OWN_OPTIONS, *TORCH_OPTIONS)
    return group | {key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}


def read_groups(saved: object, groups: list[Group]) -> list[Group]:
    """The groups as they will be: the checkpoint's hyperparameters, and our own options."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
        raise ValueError("it has no 'state'")
    if not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError("it has no 'param_groups'")
    check_version(saved.get("version", 1))
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            f"it has {len(saved['param_groups'])} parameter groups, "
            f"and this optimizer has {len(groups)}"
        )
    pairs = enumerate(zip(groups, saved["param_groups"], strict=True))
    return [_merged_group(index, group, saved_group) for index, (group, saved_group) in pairs]


def update_groups(groups: list[Group], loaded: list[Group]) -> None:
    """Takes on the loaded options. A tensor lr is filled in place, as its owner writes to it."""
    filled: dict[Tensor, float] = {}
    for group, new in zip(groups, loaded, strict=True):
        if isinstance(lr := group["lr"], Tensor):
            rate = float(new["lr"])
            if filled.setdefault(lr, rate) != rate:  # groups that shared it no longer can
                lr = lr.clone()
            new["lr"] = lr.fill_(rate)
        group.update(new)


def split_state(held: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a parameter's state into the optimizer's entries and the user's."""
    ours = {key: value for key, value in held.items() if key in KEYS}
    return ours, {key: value for key, value in held.items() if key not in KEYS}


def lay_out(
    groups: list[Group], states: Mapping[Any, Any]
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """A state dict as torch lays it out, and apart from it the user's keys in each state."""
    saved: dict[str, Any] = {"state": {}, "param_groups": []}
    users, indices = {}, itertools.count()
    for group in groups:
        keys = [next(indices) for _ in group["params"]]
        saved["param_groups"].append(group | {"params": keys})
        for parameter, key in zip(group["params"], keys, strict=True):
            if held := states.get(parameter):
                saved["state"][key], users[key] = split_state(held)
    saved["state"] |= {key: held for key, held in states.items() if not isinstance(key, Tensor)}
    return saved, users


def count_states(saved: Mapping[str, Any]) -> int:
    return sum(isinstance(held, Mapping) and not is_blank(held) for held in saved["state"].values())


class SavedStates(NamedTuple):
    ours: dict[Tensor, Any]  # for each parameter, unchecked; an empty dict if it had none
    users: dict[Tensor, dict[str, Any]]  # the user's keys in each parameter's state
    others: dict[object, object]  # the user's entries that belong to no parameter


def read_states(saved: Mapping[str, Any], groups: list[Group]) -> SavedStates:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = dict(saved["state"])
    found = [states.pop(key, {}) for key in keys]
    # What is left over under the same type of key as the parameters' was some parameter's.
    if len(set(keys)) != len(keys) or not set(map(type, keys)).isdisjoint(map(type, states)):
        raise ValueError("its 'state' and 'param_groups' do not name the same parameters")
    for index, held in enumerate(found):
        if not isinstance(held, Mapping):
            raise ValueError(f"the state of parameter {index} is a {type(held).__name__}")
    count = count_states(saved)
    if saved.get("state_count", count) != count:
        hint = "" if count else "; as the target of dcp.load, an optimizer needs capturable=True"
        raise ValueError(f"it was saved with {saved['state_count']} states, and has {count}{hint}")
    read = SavedStates({}, {}, copy.deepcopy(states))
    parameters = (parameter for group in groups for parameter in group["params"])
    for parameter, held in zip(parameters, found, strict=True):
        ours, users = split_state(held)
        # A flattened state dict has an empty dict for each live key that it did not store.
        read.ours[parameter] = {k: v for k, v in ours.items() if not isinstance(v, dict) or v}
        read.users[parameter] = moved(users, local_part(parameter).device)
    return read


def moved(entries: dict[str, Any], device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), entries)


def read_skipped_steps(saved: Mapping[str, Any]) -> int:
    count = saved["param_groups"][0].get("skipped_steps", 0)
    if not isinstance(count, int) or not 0 <= count < 2**62:
        raise ValueError(f"its 'skipped_steps' is {count!r}, which is not a count")
    return count
