"""Rotary positions in one kernel each way, where transformers' attention takes over twenty.

The attention's forward looks `apply_rotary_pos_emb` up in its module. It runs here as a copy that
finds ours instead, so the module itself is never patched.
"""

from collections.abc import Callable
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ottava._autograd import needs_autograd
from ottava._ops import FLOAT_DTYPES, ops
from ottava.functional import refuse_double_backward
from ottava.fused.conditions import is_local
from ottava.fused.known import is_transformers_own

_NAME = "apply_rotary_pos_emb"
_rotate = ops.rope.default


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    """`heads` is [batch, heads, positions, size], and usually a view of each token's heads."""
    by_token = heads.transpose(1, 2)
    turned: Tensor = _rotate(by_token.flatten(2), cos, sin, backward)
    return turned.view(by_token.shape).transpose(1, 2)


class _RotaryFunction(Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin).detach()  # as a view, it could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        cos, sin = ctx.saved_tensors
        return _turn(gradient, cos, sin, backward=True), None, None


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        all(is_local(each) and each.dtype == q.dtype for each in (q, k, cos, sin))
        and q.dtype in FLOAT_DTYPES
        and not (cos.requires_grad or sin.requires_grad)
        and q.ndim == k.ndim == 4
        and cos.shape == sin.shape
        and all(cos.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:])) for x in (q, k))
    )


class _Namespace(dict[str, Any]):
    """A module's globals as they are at each look-up, but for one."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({"__builtins__": module["__builtins__"], "__name__": module["__name__"]})
        self[_NAME] = self._apply
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        theirs = self._module[_NAME], self._module.get("rotate_half")
        if kwargs or len(args) != 4 or not (all(map(is_transformers_own, theirs)) and _fits(*args)):
            return theirs[0](*args, **kwargs)
        q, k, cos, sin = args
        run = _RotaryFunction.apply if needs_autograd() else _turn
        return run(q, cos, sin), run(k, cos, sin)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _copy(forward: Any) -> Callable[..., Any]:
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
@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_fused_rotary(forward: Any) -> Any:
    """A copy of an attention's forward, and of each decorator around it.

    The compiler must never see it, even after giving up on the caller: it reads globals as a plain
    dict, and would share what it compiled between the copy and the original.
    """
    return torch.compiler.disable(_copy(forward))
