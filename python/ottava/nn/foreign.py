"""Weights that belong to another library, such as torchao's quantised tensors."""

from typing import Any

from torch import Tensor, nn

from ottava._torch.compiler import constant_when_compiled
from ottava._torch.dtensor import local_part
from ottava._torch.subclass import intercepts_operators

# These intercept operators, yet stand for ordinary values: ottava's, the compiler's, and lazy ones.
_KNOWN_MODULES = (
    "ottava.",
    "torch._subclasses.",
    "torch.distributed._functional_collectives",
    "torch.nn.parameter",
)


def is_foreign(weight: Any) -> bool:
    """Whether a tensor subclass gives GEMMs a meaning of its own, which FP8 would bypass."""
    return type(weight) is not nn.Parameter and _is_foreign_type(type(local_part(weight)))


@constant_when_compiled
def _is_foreign_type(kind: type) -> bool:
    if kind is Tensor or not issubclass(kind, Tensor) or kind.__module__.startswith(_KNOWN_MODULES):
        return False
    return intercepts_operators(kind)


def describe(weight: Tensor) -> str:
    """The subclass and its library, for messages."""
    kind = type(local_part(weight))
    return f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
