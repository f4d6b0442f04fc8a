"""Which `forward` a module runs: its class's, or one that was put in its place."""

from collections.abc import Callable

from torch import nn

# Each tells whether a module's own `forward` only wraps its class's, and computes nothing else.
harmless_wrappers: list[Callable[[nn.Module], bool]] = []


def has_own_forward(module: nn.Module) -> bool:
    """Whether this module's `forward` was replaced. A removed wrapper may leave its class's."""
    return "forward" in module.__dict__ and not is_class_forward(module, "forward")


def computes_as_its_class(module: nn.Module) -> bool:
    return not has_own_forward(module) or any(applies(module) for applies in harmless_wrappers)


def is_class_forward(module: nn.Module, name: str) -> bool:
    """Whether the module's own attribute of this name is its class's `forward`, bound to it."""
    method = module.__dict__.get(name)
    is_own = getattr(method, "__self__", None) is module
    return is_own and getattr(method, "__func__", None) is type(module).forward
