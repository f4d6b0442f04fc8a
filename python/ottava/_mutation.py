"""What an operator writes to, for tensor subclasses that must see every write."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.futures import Future
from torch.utils._pytree import tree_leaves


def written_tensors(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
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
