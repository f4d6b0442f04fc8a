"""Guards on the modules that own a cached or packed weight, tied embeddings included."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ottava._torch.modules import apply_by_class, has_hook, own_parameters
from ottava.weights.checkpoints import after_save, before_load
from ottava.weights.modes import become
from ottava.weights.tensor import Float8Weight


def guard_state_dicts(module: nn.Module) -> None:
    """Makes a module's state dicts ordinary, and its loading keep each weight's mode."""
    if not has_hook(module, after_save):
        module.register_state_dict_post_hook(after_save)
        module.register_load_state_dict_pre_hook(before_load)


def guard_moves(module: nn.Module) -> None:
    """Makes `to` and its kin use `moving_weights`, as they do in an FP8 layer."""
    vars(module).setdefault("_apply", _Apply(module))


class _Apply:
    """Module._apply for one module whose class is not ours."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)

    def __reduce__(self) -> tuple[object, ...]:
        return _Apply, (self.module(),)  # a copy of the module gets one of its own

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> object:
        module = self.module()
        with moving_weights(module, fn):
            return apply_by_class(module, fn, recurse)


@contextmanager
def moving_weights(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Hides a module's held weights from Module._apply, and converts them afterwards.

    Left to itself, it would replace such tensor subclasses, and drop their hooks and attributes.
    """
    parameters = own_parameters(module)
    held = {name: p for name, p in parameters.items() if isinstance(p, Float8Weight)}
    try:
        parameters.update(dict.fromkeys(held))
        yield
        parameters.update(held)
    except BaseException:  # unlike `finally`, this covers Ctrl-C in the line above
        parameters.update(held)
        raise
    for weight in held.values():
        _move(weight, function)


@torch.no_grad()
def _move(weight: Float8Weight, function: Callable[[Tensor], Tensor]) -> None:
    store = weight.store
    store.is_moving = True
    try:
        moved = function(weight)
    finally:
        store.is_moving = False
    gradient = None if weight.grad is None else function(weight.grad)
    if moved is not weight:
        weight.grad = None
        become(weight, weight.holding(moved))
    weight.grad = gradient
