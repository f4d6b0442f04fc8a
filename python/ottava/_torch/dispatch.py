"""What a tensor subclass needs to know of the operators that reach it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.futures import Future
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

__all__ = ["OpOverload", "register_pytree_node", "tree_leaves", "tree_map_only"]

aten: Any = torch.ops.aten
# What an operator is called with. The types depend on its schema.
Arguments = Sequence[Any]
Keywords = dict[str, Any]

# Some public calls reach the dispatcher as these private operators.
TO_COPY = aten._to_copy
PIN_MEMORY = aten._pin_memory
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}

outside_modes = _disable_current_modes


def foreach(name: str) -> Any:
    """The overloads of the operator that applies `name` to each tensor of a list."""
    return getattr(aten, f"_foreach_{name}")


def is_in_a_mode() -> bool:
    """Whether a dispatch mode, such as the compiler's, sees each operator now."""
    return _get_current_dispatch_mode() is not None


def operators_in(namespace: str) -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(name for space, _, name in names if space == namespace)


def argument_names(func: OpOverload) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


def is_mutating(func: OpOverload) -> bool:
    return func._schema.is_mutable


@cache
def is_composite(func: OpOverload) -> bool:
    """Whether `func.decompose` runs it as other operators."""
    return func.namespace == "aten" and func._can_decompose()


def is_separable(func: OpOverload) -> bool:
    """Whether this is an operator over lists, of which each position stands alone."""
    over_lists = func._schema.name.startswith(("aten::_foreach_", "aten::_fused_"))
    # The Tensor overloads may hold one scalar for each position in a single tensor.
    return over_lists and func._overloadname != "Tensor"


def written_tensors(func: OpOverload, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The arguments that a call changes."""
    return [
        tensor
        for index, name in _written_arguments(func)
        for tensor in tree_leaves(args[index] if index < len(args) else kwargs.get(name))
    ]


@cache
def _written_arguments(func: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = func._schema.arguments
    if func.namespace == "c10d" and func._schema.name.endswith("_"):
        return ((0, arguments[0].name),)  # these schemas mark no write
    return tuple(
        (index, argument.name)
        for index, argument in enumerate(arguments)
        if argument.alias_info and argument.alias_info.is_write
    )


def awaited(result: Any) -> Any:
    """A collective's result once its values have arrived, for a subclass to encode them."""
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if work is None:
        return result
    work.wait()
    if isinstance(result, tuple):
        return result
    done: Future[list[Tensor]] = Future()  # a second wait for a gloo receive never ends
    done.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
