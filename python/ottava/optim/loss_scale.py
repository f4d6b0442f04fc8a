"""Tells whether a backward pass carries a GradScaler's loss scale.

A scaler shows itself to an optimizer only after the backward pass, which is too late for
`step_in_backward`. So the first optimizer with that option has `GradScaler.scale` mark its results.
"""

import weakref
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ottava._torch.autograd import after_backward
from ottava._torch.dispatch import tree_leaves


class _ScaledPass:
    """A final callback, which autograd drops when the pass ends, also by an exception."""

    def __call__(self) -> None:
        _running.discard(self)


_running: "weakref.WeakSet[_ScaledPass]" = weakref.WeakSet()


def is_backward_scaled() -> bool:
    return bool(_running)


def _begin(_gradient: Tensor) -> None:
    scaled = _ScaledPass()
    _running.add(scaled)
    after_backward(scaled)


@cache
def watch_scalers() -> None:
    scale = GradScaler.scale

    @wraps(scale)
    def marking(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        for loss in tree_leaves(scaled) if scaler.is_enabled() else ():
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(_begin)
        return scaled

    GradScaler.scale = marking  # type: ignore[method-assign,assignment]
