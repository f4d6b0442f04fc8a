"""Tells the core which module's work a thread is doing, in forward and in backward."""

import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from ottava._ops import ops

Output = TypeVar("Output")

_CLAIMED = "ottava.check"


class Site(Protocol):
    """Where one module's casts and products are reported."""

    @property
    def handle(self) -> int:
        """Its audit in the core, or 0 once that is closed."""

    def show_weights(self) -> None: ...

    def raise_fault(self) -> None: ...


SiteOf = Callable[[Sequence[nn.Module]], Site]


class _Calls(threading.local):
    """The tracked modules that this thread is inside, each with the audit that it displaced."""

    def __init__(self) -> None:
        self.stack: list[tuple[object, Site, int]] = []


_calls = _Calls()
_lock = threading.Lock()
_sites: dict[int, SiteOf] = {}
# The hooks are global, so that a model copied or saved under a check carries none of them.
_installed = ExitStack()


def track(modules: Collection[nn.Module], site_of: SiteOf) -> None:
    """Starts to direct each module's work to its site."""
    with _lock:
        if any(id(module) in _sites for module in modules):
            raise ValueError("this model, or a part of it, is already being checked")
        if not _sites:
            _install()
        _sites.update(dict.fromkeys(map(id, modules), site_of))


def untrack(modules: Collection[nn.Module]) -> None:
    """Undoes `track`. After the last model, nothing is left that costs time."""
    with _lock:
        for module in modules:
            del _sites[id(module)]
        if not _sites:
            _installed.close()
    # KeyboardInterrupt skips the hook that leaves a module.
    _calls.stack[:] = [call for call in _calls.stack if call[0] not in modules]


def is_on() -> bool:
    """Whether any model is being checked."""
    return bool(_sites)


def run_together(layers: Sequence[nn.Module], inputs: Any, run: Callable[[], Output]) -> Output:
    """Calls `run`, whose operator does the work of these layers and numbers them in order."""
    site_of = _sites.get(id(layers[0]))
    if site_of is None:
        return run()
    output = None
    try:
        _push(run, site_of(layers), inputs)
        output = run()
    finally:
        _leave(run, inputs, output)
    return output


def _install() -> None:
    # Compiled code runs no hooks, so its layers would pass unseen.
    _installed.enter_context(torch.compiler.set_stance("force_eager"))
    # catch_warnings would also undo the filters that others set meanwhile.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
    _installed.callback(_drop_filter, warnings.filters[0])
    _installed.enter_context(register_module_forward_pre_hook(_enter))
    _installed.enter_context(register_module_forward_hook(_leave, always_call=True))


def _drop_filter(entry: object) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


def _enter(module: nn.Module, inputs: Any) -> None:
    site_of = _sites.get(id(module))
    if site_of is not None:
        _push(module, site_of([module]), inputs)


def _push(caller: object, site: Site, inputs: Any) -> None:
    _claim(inputs, _calls.stack[-1][1] if _calls.stack else None)
    _calls.stack.append((caller, site, ops.audit_attach(site.handle)))
    site.show_weights()


def _leave(caller: object, _: Any, output: Any) -> None:
    if not _calls.stack or _calls.stack[-1][0] is not caller:
        return
    _, site, displaced = _calls.stack.pop()
    ops.audit_attach(displaced)
    if output is not None:  # else an error is on its way, and would swallow ours
        _claim(output, site)
        site.raise_fault()


HOOKS = (_enter, _leave)


def _claim(values: Any, site: Site | None) -> None:
    """Gives `site` the autograd nodes behind `values` that no other site has yet."""
    nodes = [leaf.grad_fn for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    while nodes:
        node: Any = nodes.pop()
        if node is None or not node.next_functions or _CLAIMED in node.metadata:
            continue
        node.metadata[_CLAIMED] = True
        nodes.extend(parent for parent, _ in node.next_functions)
        if site is not None and isinstance(node, BackwardCFunction):
            _follow_into_backward(node, site)


def _follow_into_backward(node: Any, site: Site) -> None:
    displaced = 0

    def enter(_: Any) -> None:
        nonlocal displaced
        displaced = ops.audit_attach(site.handle)

    def leave(*_: Any) -> None:
        ops.audit_attach(displaced)
        site.raise_fault()

    node.register_prehook(enter)
    node.register_hook(leave)
