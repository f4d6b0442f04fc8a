"""Marks for torch.compile. Its public decorators would import the compiler, a thousand modules."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., object])


def constant_when_compiled(function: Function) -> Function:
    """The compiler runs this function as it traces, and keeps the result as a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    # After a graph break the compiler would otherwise take it for a frame of its own.
    actions: Any = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function) -> Function:
    """The compiler runs this function, and all that it calls, eagerly."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def setup_code(function: Function) -> Function:
    """`never_compiled` for code that programs run once, which must not make them import Dynamo."""
    uncompiled = never_compiled(function)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run  # type: ignore[return-value]


@constant_when_compiled
def is_exporting() -> bool:
    """Whether torch.export is tracing. Asked inside a trace, torch.compile would also say yes."""
    return torch.compiler.is_exporting()
