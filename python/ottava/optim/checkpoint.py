"""Checks a whole `state_dict`, ours or torch.optim.AdamW's, before anything is loaded."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ottava.optim.options import OWN_OPTIONS, TORCH_OPTIONS, Group, check_group
from ottava.optim.state import check_version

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
    ignored = ("params", "param_names", "skipped_steps", *OWN_OPTIONS, *TORCH_OPTIONS)
    return group | {key: copy.deepcopy(value) for key, value in saved.items() if key not in ignored}


def read_groups(saved: Any, groups: list[Group]) -> list[Group]:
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
    """A tensor lr is filled in place, since its owner goes on writing to it."""
    filled: dict[Tensor, float] = {}
    for group, new in zip(groups, loaded, strict=True):
        if isinstance(lr := group["lr"], Tensor):
            rate = float(new["lr"])
            if filled.setdefault(lr, rate) != rate:  # groups that shared it no longer can
                lr = lr.clone()
            new["lr"] = lr.fill_(rate)
        group.update(new)


def read_states(saved: Mapping[str, Any], groups: list[Group]) -> dict[Tensor, Any]:
    """Each parameter's saved state, unchecked. One that had none gets an empty dict."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = saved["state"]
    if len(set(keys)) != len(keys) or not states.keys() <= set(keys):
        raise ValueError("its 'state' and 'param_groups' do not name the same parameters")
    count = sum(state != {} for state in states.values())
    if saved.get("state_count", count) != count:
        raise ValueError(f"it was saved with {saved['state_count']} states, and has {count}")
    parameters = [parameter for group in groups for parameter in group["params"]]
    return {parameter: states.get(key, {}) for parameter, key in zip(parameters, keys, strict=True)}


def read_skipped_steps(saved: Mapping[str, Any]) -> int:
    count = saved["param_groups"][0].get("skipped_steps", 0)
    if not isinstance(count, int) or not 0 <= count < 2**62:
        raise ValueError(f"its 'skipped_steps' is {count!r}, which is not a count")
    return count
