"""How a lower layer reaches a feature above it, which loads only when it is first needed.

`ottava/__init__.py` names the function behind each hook.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from ottava._torch.compiler import constant_when_compiled
from ottava._torch.patches import after_import

providers: dict[str, str] = {}  # each hook's "module:function"
adapters: dict[str, str] = {}  # for another library's module, the "module:function" to wrap it
_loaded: dict[str, tuple[ModuleType, str]] = {}


def call(hook: str, *arguments: object) -> Any:
    """Runs the function behind a hook, also in compiled code."""
    _load(hook)
    module, name = _loaded[hook]
    return getattr(module, name)(*arguments)


@constant_when_compiled
def _load(hook: str) -> bool:
    if hook not in _loaded:
        module, _, name = providers[hook].partition(":")
        _loaded[hook] = import_module(module), name
    return True


@cache
def start_adapters() -> None:
    """Starts to wrap other libraries. Each new FP8 layer calls this, and only the first counts."""
    for name, adapter in adapters.items():
        after_import(name, lambda module, adapter=adapter: resolve_name(adapter)(module))  # type: ignore[misc]


def lazy_names(
    package: str, homes: dict[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Each name is imported from its home on first use."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(f"{package}.{homes[name]}")
        found = home if name == homes[name] else getattr(home, name)
        setattr(sys.modules[package], name, found)
        return found

    def listed() -> list[str]:
        return sorted({*vars(sys.modules[package]), *homes} - {"TYPE_CHECKING"})

    return find, listed
