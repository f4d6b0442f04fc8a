"""The hook through which an optimizer hears that a parameter's gradient is ready."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor

from ottava._autograd import is_in_backward


class _Listener:
    """Holds its optimizer weakly, so that one that was discarded stops acting."""

    def __init__(self, method: Callable[[Tensor, int], None], group_index: int) -> None:
        self._method = weakref.WeakMethod(method)
        self._group_index = group_index

    def __call__(self, parameter: Tensor) -> None:
        method = self._method()
        if method is not None:
            method(parameter, self._group_index)


def listen(
    parameter: Tensor, method: Callable[[Tensor, int], None] | None, group_index: int
) -> None:
    """Has `method(parameter, group_index)` called, or nothing, in place of an earlier optimizer."""
    hooks = parameter._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Listener)]:
        del hooks[key]
    if method is not None and parameter.requires_grad:
        listener = _Listener(method, group_index)
        listener.__torch_unserializable__ = True  # type: ignore[attr-defined]
        parameter.register_post_accumulate_grad_hook(listener)


def reattach(parameters: Iterable[Tensor]) -> None:
    """torch.utils.swap_tensors, which Module.to() may use, leaves hooks listed but silent."""
    if is_in_backward():  # one of them may be running
        return
    for parameter in parameters:
        if hooks := parameter._post_accumulate_grad_hooks:
            parameter._post_accumulate_grad_hooks = hooks
