"""When the histories of delayed scaling advance: as an optimizer steps their model."""

import weakref
from collections.abc import Iterable
from functools import cache
from threading import Lock
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ottava._ops import ops
from ottava._ops.layout import history_layout
from ottava._torch.compiler import never_compiled
from ottava._torch.optimizers import inner_optimizer
from ottava._torch.process_groups import reachable, take_largest
from ottava._torch.tensors import foreach_copy_
from ottava.nn.checks import require_module

# In the order of their making, which is the order of their collectives on every rank.
_watches: "weakref.WeakKeyDictionary[Watch, None]" = weakref.WeakKeyDictionary()
_watches_lock = Lock()
# A ZeroRedundancyOptimizer ends the step itself, after the optimizer inside it.
_inner_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class Watch:
    """Lives on a module, and advances its histories when an optimizer steps its parameters."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.group: dist.ProcessGroup | None = None
        with _watches_lock:
            _hook_optimizers()
            _watches[self] = None

    def __reduce__(self) -> tuple[object, ...]:
        return Watch, (self.module(),)  # a copy of the module gets a watch of its own


def watch(module: nn.Module) -> Watch:
    """The module's watch, made on first use."""
    if "_fp8_watch" not in vars(module):
        vars(module)["_fp8_watch"] = Watch(module)
    found: Watch = vars(module)["_fp8_watch"]
    return found


def sync_scales(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Ends a step of delayed scaling, for loops that use no torch optimizer.

    Layers that ran no backward pass since their last step are left as they are. With a `group`,
    its ranks first agree on each amax, in one all-reduce.
    """
    require_module(model, "sync_scales")
    if group is None and "_fp8_watch" in vars(model):
        group = watch(model).group
    layers = _delayed_layers(model)
    if group is not None:
        _agree(layers, group)
    _advance(layers)


def _delayed_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if vars(layer).get("scale_state") is not None]


def _agree(layers: list[Any], group: dist.ProcessGroup) -> None:
    if not layers:
        return
    observed = [each.scale_state[:, history_layout(each.recipe.text).observed] for each in layers]
    device = reachable(observed[0], group).device
    merged = torch.cat([column.to(device) for column in observed])
    take_largest(merged, group)
    foreach_copy_(observed, list(merged.split([len(column) for column in observed])))


def _advance(layers: Iterable[Any]) -> None:
    by_device: dict[torch.device, tuple[list[Tensor], list[str]]] = {}
    for layer in layers:
        states, recipes = by_device.setdefault(layer.scale_state.device, ([], []))
        for state in layer.scale_state.split(history_layout(layer.recipe.text).rows):
            states.append(state)
            recipes.append(layer.recipe.text)
    for states, recipes in by_device.values():
        ops.advance_histories(states, recipes)


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if (inner := inner_optimizer(optimizer)) is not optimizer:
        _inner_optimizers.add(inner)


@never_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    with _watches_lock:
        watches = list(_watches)
    if not watches or optimizer in _inner_optimizers:
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    due, frozen, waiting = set(), set(), set()
    for watched in watches:
        module = watched.module()
        if module is None:
            continue
        layers, parameters = _delayed_layers(module), list(module.parameters())
        if not stepped.isdisjoint(map(id, parameters)):
            if watched.group is not None:
                _agree(layers, watched.group)
            due.update(layers)
        elif watched.group is None and not any(p.requires_grad for p in parameters):
            frozen.update(layers)
        else:
            waiting.update(layers)
    # A wholly frozen model, as under prompt tuning, has no optimizer of its own to wait for.
    _advance(due | (frozen - waiting))


@cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_optimizer_step_pre_hook(_before_step)
