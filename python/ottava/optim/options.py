"""What a parameter group may ask for."""

import math
from operator import itemgetter
from typing import Any

import torch

from ottava._torch.process_groups import has_other_ranks

Group = dict[str, Any]

# Checkpoints name a format by its position here, so new ones go at the end.
STATES = ("fp8", "hif8", "mxfp8", "fp32")

# How an optimizer runs, as opposed to what it has learned. Loading a checkpoint leaves these alone.
OWN_OPTIONS = ("states", "grads", "max_grad_norm", "offload", "step_in_backward")

# The options that decide how a group's states and gradients are held.
storage_options = itemgetter("states", "amsgrad", "offload", "grads", "step_in_backward")

# torch.optim.AdamW's choices of implementation, at their defaults.
TORCH_OPTIONS = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "decoupled_weight_decay": True,
}


def _is_number(value: object) -> bool:
    return value.numel() == 1 if torch.is_tensor(value) else hasattr(value, "__float__")


def _check_range(name: str, value: Any, limit: float = math.inf) -> None:
    if not _is_number(value) or not 0 <= value < limit:
        raise ValueError(f"{name} must be one number in [0, {limit}), not {value!r}")


def check_group(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        _check_range(name, group[name])
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
    for index, beta in enumerate(betas):
        _check_range(f"betas[{index}]", beta, 1)
    if group["states"] not in STATES:
        raise ValueError(f"states must be one of {', '.join(STATES)}, not {group['states']!r}")
    if group["grads"] not in (None, "fp16"):
        raise ValueError(f"grads must be None or 'fp16', not {group['grads']!r}")
    max_norm = group["max_grad_norm"]
    if max_norm is not None and not (_is_number(max_norm) and max_norm > 0):
        raise ValueError(f"max_grad_norm must be None or above 0, not {max_norm!r}")
    for name in ("amsgrad", "maximize", "offload", "step_in_backward"):
        if group[name] not in (True, False):
            raise ValueError(f"{name} must be True or False, not {group[name]!r}")
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: rounding has no derivative")
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"] != 0:
        raise ValueError("this is AdamW: weight decay is always decoupled, unlike Adam's")
    if group["step_in_backward"]:
        check_step_in_backward(group)


def check_step_in_backward(group: Group) -> None:
    if group["max_grad_norm"] is not None:
        raise ValueError(
            "step_in_backward cannot honour max_grad_norm: the norm is known only after the "
            "last gradient"
        )
    if group["grads"] is not None:
        raise ValueError("step_in_backward keeps no gradients, so grads must be None")
    if has_other_ranks():
        raise ValueError(
            "step_in_backward works in one process only: it would step before the ranks "
            "have summed their gradients"
        )


def shared_option(groups: list[Group], name: str) -> Any:
    """The value of an option that concerns the whole step."""
    values = {group[name] for group in groups}
    if len(values) > 1:
        raise ValueError(f"{name} must be the same in all parameter groups, not {values}")
    return values.pop()
