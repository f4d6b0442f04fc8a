"""Wrappers around torch's own functions, where it offers no hook."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with a module once somebody has imported it, which may be now."""
    if name in sys.modules:
        callback(import_module(name))  # which waits if another thread is still importing it
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def wrap_splitting(parallel: Any, wrapper: Wrapper) -> None:
    """Wraps `split(style, module, mesh)` of the styles in torch.distributed.tensor.parallel."""
    for style in (parallel.ColwiseParallel, parallel.RowwiseParallel):
        style._apply = wrapper(style._apply)


def wrap_broadcast(state_dict: Any, wrapper: Wrapper) -> None:
    """Wraps `broadcast(full, local, ...)` of torch.distributed.checkpoint.state_dict."""
    state_dict._broadcast_state_dict = wrapper(state_dict._broadcast_state_dict)


def wrap_operator(packet: Any, wrapper: Wrapper) -> Callable[[], None]:
    """Wraps what `torch.ops.X.Y` and its default overload call, until the result is called."""
    originals = [(operator, operator._op) for operator in (packet, packet.default)]
    for operator, run in originals:
        operator._op = wrapper(run)

    def undo() -> None:
        for operator, run in originals:
            operator._op = run

    return undo
