"""What autograd is doing, and so when an operator may run bare without losing a derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, Variable, forward_ad

Pack = Callable[[Tensor], object]
Unpack = Callable[[Any], Tensor]


def needs_autograd() -> bool:
    """Whether a layer must run as its autograd Function, which also refuses tangents.

    `no_grad` does not stop forward-mode derivatives, and a bare operator would give them as zero.
    """
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return False
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("torch.func cannot transform an FP8 layer; exclude it")
    return True


def apply(function: Any, *arguments: object) -> Any:
    """`function.apply`, after `needs_autograd`. Eager code skips its slow part for torch.func."""
    if torch.compiler.is_dynamo_compiling():
        return function.apply(*arguments)
    return super(Function, function).apply(*arguments)


def wants_derivative(tensor: Tensor) -> bool:
    """Whether results computed from this tensor are expected to carry a derivative."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass has ended."""
    Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Pack, Unpack] | None:
    """The innermost `saved_tensors_hooks` that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def replace_saved_tensor_hooks(pack: Pack, unpack: Unpack) -> None:
    """Replaces the innermost hooks. The context that set those will remove these instead."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)
