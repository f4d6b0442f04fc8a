"""Registers the shapes of an operator's results, for torch.compile and the meta device."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps

import torch
from torch import Tensor

from ottava._torch.dispatch import tree_leaves

Shapes = Callable[..., object]


def register_fake(name: str, on_host: Collection[str] = ()) -> Callable[[Shapes], Shapes]:
    """torch.library.register_fake, which also refuses a mix of meta and real tensors.

    One meta argument sends a call here, and a real one would then get it uninitialised results.
    `on_host` names the arguments that are on the CPU wherever the others are.
    """

    def register(shapes: Shapes) -> Shapes:
        signature = inspect.signature(shapes)

        @wraps(shapes)
        def checked(*arguments: object, **keywords: object) -> object:
            named = signature.bind(*arguments, **keywords).arguments
            places = [
                (key, leaf.device.type == "meta")
                for key, value in named.items()
                for leaf in tree_leaves(value)
                if isinstance(leaf, Tensor)
            ]
            meta = [key for key, is_meta in places if is_meta]
            if meta and any(not is_meta and key not in on_host for key, is_meta in places):
                raise ValueError(
                    f"{name} got {meta[0]} on the meta device, beside tensors that have values"
                )
            return shapes(*arguments, **keywords)

        torch.library.register_fake(name, checked)
        return shapes

    return register


def register_without_result(*names: str) -> None:
    """Registers operators that only write to their arguments."""

    def no_result(*tensors: object) -> None:
        return None

    for name in names:
        register_fake(name)(no_result)


def require_tensors(**arguments: Tensor | None) -> None:
    """Refuses None, which torch passes to a Python operator even where a Tensor is declared."""
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} must be a tensor, not None")
