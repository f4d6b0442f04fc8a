"""Changing a module in place, by giving it a class that is made from its own."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ottava.nn.forwards import is_class_forward

_ORIGINAL = "_original_class"


def derive(
    original: type, bases: tuple[type, ...], blank: Callable[[Any], nn.Module], **members: object
) -> type[Any]:
    """A subclass of the same name, which is how transformers and Accelerate find modules.

    Args:
        original: the class that it stands in for.
        bases: its bases, `original` among them.
        blank: makes an empty instance of it, given `original`. No name leads to the class, so
            pickles name this function, which therefore must stay reachable under that name.
        members: its own attributes.
    """

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return blank, (original,), module.__getstate__()

    members |= {_ORIGINAL: original, "__reduce_ex__": reduce, "__module__": blank.__module__}
    return type(original.__name__, bases, members)


def original_class(module: nn.Module, *, inherited: bool = False) -> type[nn.Module] | None:
    """What the module's class was derived from. `inherited` sees through a wrapper's subclass."""
    kind = type(module)
    return getattr(kind, _ORIGINAL, None) if inherited else vars(kind).get(_ORIGINAL)


def change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    """Changes a module's class, and with it each `forward` that a wrapper holds or left behind."""
    bound = [name for name in vars(module) if is_class_forward(module, name)]
    module.__class__ = new_class
    vars(module).update(dict.fromkeys(bound, new_class.forward.__get__(module)))
