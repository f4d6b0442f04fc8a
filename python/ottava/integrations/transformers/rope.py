"""Our RoPE kernel inside transformers' attention, whose own RoPE takes over twenty kernels.

transformers has no hook between the projections and RoPE, and an attention forward of our own would
have to repeat each release's cache protocol. But its forward looks `apply_rotary_pos_emb` up among
its globals. So a copy of it runs that finds ours there, and the module itself is never patched.
"""

from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch

from ottava._torch.compiler import never_compiled
from ottava.fused.registry import Forward, is_from
from ottava.fused.rope import fits, rope

_NAME = "apply_rotary_pos_emb"


def _is_unpatched(function: object) -> bool:
    if isinstance(function, torch.nn.Module):  # the `kernels` package turns some into modules
        return type(function).__module__.startswith("transformers.")
    return function is not None and is_from("transformers", function)


class _Namespace(dict[str, object]):
    """A live view of a module's globals, in which only RoPE is ours."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({"__builtins__": module["__builtins__"], "__name__": module["__name__"]})
        self[_NAME] = self._apply
        self._module = module

    def __missing__(self, name: str) -> object:
        return self._module[name]

    def _apply(self, *args: Any, **kwargs: object) -> object:
        theirs = self._module[_NAME], self._module.get("rotate_half")
        if kwargs or len(args) != 4 or not (all(map(_is_unpatched, theirs)) and fits(*args)):
            return theirs[0](*args, **kwargs)
        q, k, cos, sin = args
        return rope(q, cos, sin), rope(k, cos, sin)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _copy(forward: Any) -> Forward:
    namespace, cells = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        replaced = CellType(_copy(inner))
        cells = cells and tuple(replaced if _holds(cell, inner) else cell for cell in cells)
    elif _NAME in namespace:
        namespace = _Namespace(namespace)
    copy = FunctionType(forward.__code__, namespace, None, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return update_wrapper(copy, forward)


@cache
@never_compiled
def with_fused_rope(forward: Forward) -> Any:
    """A copy of an attention's forward, and of each decorator around it.

    The compiler must never see it, even after giving up on the caller: it reads globals as a plain
    dict, and would share what it compiled between the copy and the original.
    """
    return torch.compiler.disable(_copy(forward))
