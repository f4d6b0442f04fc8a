"""What classes of modules compute, so that fused operators can stand in for them.

A class is registered by its qualified name, and so need not be imported.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ottava import _hooks
from ottava._torch.compiler import constant_when_compiled
from ottava.fused.functional import Norm

Forward = Callable[..., object]


@dataclass(frozen=True)
class Sublayer:
    """The names of a block's attention or MLP, and of the norms before and after it."""

    norm: str
    module: str
    last_norm: str | None = None


@dataclass(frozen=True)
class Block:
    """A transformer block. Its own forward runs, and calls each of these once."""

    sublayers: tuple[Sublayer, ...]


@dataclass(frozen=True)
class Attention:
    """An attention module. Its own forward runs, and gives its input to each of these layers.

    Attributes:
        obstacle: why a module of the class cannot be fused now, if it cannot.
        eager_forward: makes a faster forward of the class's, for code that is not compiled.
    """

    layer_names: tuple[str, ...]
    obstacle: Callable[[Any], str | None] | None = None
    eager_forward: Callable[[Forward], Forward] | None = None


@dataclass(frozen=True)
class MLP:
    """A gated MLP: its gate, up (or those two merged) and down. Its forward is replaced.

    Attributes:
        activation: the gate kernel's name for it, unless the module holds it as `act_fn`.
    """

    layer_names: tuple[str, ...]
    activation: str | None = None


@dataclass(frozen=True)
class RMSNorm:
    """A norm whose forward is replaced. `read(module, input)` says what it computes."""

    read: Callable[[Any, Tensor], Norm]


@dataclass(frozen=True)
class Activation:
    """An activation. `name(module)` is the gate kernel's name for it, if that kernel has it."""

    name: Callable[[Any], str | None]


Meaning = Block | Attention | MLP | RMSNorm | Activation

_meanings: dict[str, Meaning] = {}
_names_used: dict[str, set[str]] = {}

transparent_decorators: set[str] = set()  # packages that wrap a forward and keep its meaning
read_only_hooks: set[str] = set()  # modules whose forward hooks only read an output


def register(name: str, meaning: Meaning, names_used: str | None = None) -> None:
    """Says what the class of this qualified name computes.

    Args:
        name: as in "torch.nn.modules.activation.SiLU".
        meaning: what it computes.
        names_used: the globals and attributes that its forward names, for a forward that is
            replaced. A release that uses others may mean something else, and is left alone.
    """
    _meanings[name] = meaning
    if names_used is not None:
        _names_used[name] = set(names_used.split())


def meaning_of(cls: type) -> Meaning | None:
    """What a class computes. None if it is not registered, is a subclass, or is patched."""
    name = _registered_name(cls)
    return None if name is None else _meanings[name]


@constant_when_compiled
def _registered_name(cls: Any) -> str | None:
    return _name_if_unpatched(cls, cls.forward)


@cache
def _name_if_unpatched(cls: type, forward: Forward) -> str | None:
    _hooks.call("integrations")
    name = f"{cls.__module__}.{cls.__qualname__}"
    if name not in _meanings or not is_from(cls.__module__.partition(".")[0], forward):
        return None
    if name in _names_used and set(forward.__code__.co_names) != _names_used[name]:
        return None
    return name


def is_from(package: str, function: object) -> bool:
    """Whether a function and all that it wraps are the package's own, rather than a patch."""
    while function is not None:
        origin = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        is_transparent = origin in transparent_decorators and hasattr(function, "__wrapped__")
        if origin != package and not is_transparent:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def torch_norm(module: nn.RMSNorm, input: Tensor) -> Norm:
    """What an nn.RMSNorm computes."""
    epsilon = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    return Norm(module.weight, float(epsilon), 0.0, input.dtype)


SILU, GELU_TANH = Activation(lambda _: "silu"), Activation(lambda _: "gelu_tanh")

register("torch.nn.modules.normalization.RMSNorm", RMSNorm(torch_norm))
register("torch.nn.modules.activation.SiLU", SILU)
register(
    "torch.nn.modules.activation.GELU",
    Activation(lambda gelu: "gelu_tanh" if gelu.approximate == "tanh" else None),
)
