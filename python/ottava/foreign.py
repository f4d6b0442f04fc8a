"""Weights that belong to another library, such as torchao's quantised tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from ottava._dtensor import local_part

# These intercept operators, yet stand for ordinary values: ottava's, the compiler's, and lazy ones.
_KNOWN_MODULES = (
    "ottava.",
    "torch._subclasses.",
    "torch.distributed._functional_collectives",
    "torch.nn.parameter",
)


def is_foreign(weight: Any) -> bool:
    """Whether a tensor subclass gives products a meaning of its own, which FP8 would bypass."""
    return type(weight) is not nn.Parameter and _intercepts_operators(type(local_part(weight)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _intercepts_operators(kind: type) -> bool:
    if kind is Tensor or not issubclass(kind, Tensor) or kind.__module__.startswith(_KNOWN_MODULES):
        return False
    own = (vars(base) for base in kind.__mro__ if base not in nn.Parameter.__mro__)
    disabled = None, torch._C._disabled_torch_function_impl
    return any(
        "__torch_dispatch__" in members or members.get("__torch_function__") not in disabled
        for members in own
    )


def describe(weight: Tensor) -> str:
    """The subclass and its library, for messages."""
    kind = type(local_part(weight))
    return f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
