"""The hook through which an optimizer hears that a parameter's gradient is ready."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor

from ottava._torch.autograd import is_in_backward
from ottava._torch.tensors import gradient_hooks, revive_hooks


class _Listener:
    """Holds its optimizer weakly, so that one that was discarded stops acting."""

    __torch_unserializable__ = True

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self.method = weakref.WeakMethod(method)

    def __call__(self, parameter: Tensor) -> None:
        method = self.method()
        if method is not None:
            method(parameter)


def listen(parameters: Iterable[Tensor], method: Callable[[Tensor], None] | None) -> None:
    """Calls `method`, if any, as each gradient is ready. It replaces an earlier optimizer's."""
    if is_in_backward():  # one of the hooks may be running
        return
    for parameter in parameters:
        hooks = gradient_hooks(parameter)
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Listener)]:
            del hooks[key]
        if method is not None and parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_Listener(method))
            revive_hooks(parameter)  # Module.to() may have swapped its contents
