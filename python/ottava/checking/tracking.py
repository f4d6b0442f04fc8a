"""Intercepts the operators while a check is open, and leaves no trace afterwards.

Eager code and compiled graphs call the same operator objects, on whichever thread, and the compiler
neither traces nor guards on what those call. A kernel in the dispatcher would do as much, but
cannot be removed while another thread is calling it.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple

import torch

from ottava._torch.compiler import never_compiled
from ottava._torch.dispatch import argument_names, tree_leaves
from ottava._torch.patches import wrap_operator
from ottava._torch.process_groups import is_distributed
from ottava.checking.owners import Owner, Owners, is_real
from ottava.checking.saved_tensors import follow_hooks

Stage = Literal["weight", "shard", "forward", "backward"]
# Runs an operator's call for these layers. None stands for one outside the model.
Runner = Callable[[Sequence[Owner | None], Stage, Callable[[], object]], object]


class _Route(NamedTuple):
    stage: Stage
    key: str  # the argument that identifies the layer, or a list that identifies several
    derived: str | int | None = None  # the argument or result that identifies it in a later call


_OPERATORS = {
    "refresh_cache": _Route("weight", "values", "operand"),
    "transpose_weight": _Route("weight", "codes", 0),
    "to_operand_layout": _Route("weight", "codes", 0),
    "cast_shard": _Route("shard", "values"),
    "linear_forward": _Route("forward", "weight", 2),
    "grouped_forward": _Route("forward", "weight", 2),
    "fused_forward": _Route("forward", "weights", 2),
    "linear_backward": _Route("backward", "amax"),
    "grouped_backward": _Route("backward", "amax"),
    "fused_backward": _Route("backward", "amaxes"),
}
# A pass of sequence parallelism calls many operators that never see the weight, so the whole pass
# is routed instead. It is never compiled.
_PASSES = {"forward": _Route("forward", "weight", "ctx"), "backward": _Route("backward", "ctx")}

_lock = threading.Lock()
_checks: dict[Owners, Runner] = {}
_installed = ExitStack()
_thread = threading.local()


def track(owners: Owners, runner: Runner) -> None:
    """Starts to hand the work of these layers to `runner`."""
    with _lock:
        taken = {owner.layer for other in _checks for owner in other.all}
        if any(owner.layer in taken for owner in owners.all):
            raise ValueError("this model, or a part of it, is already being checked")
        if not _checks:
            _install()
        _checks[owners] = runner


def untrack(owners: Owners) -> None:
    """Undoes `track`. After the last model, nothing is left that costs time."""
    with _lock:
        del _checks[owners]
        if not _checks:
            _installed.close()


def _install() -> None:
    def intercept(holder: object, name: str, route: _Route) -> None:
        run = getattr(holder, name)
        _installed.callback(setattr, holder, name, vars(holder)[name])
        setattr(holder, name, _Interceptor(run, list(inspect.signature(run).parameters), route))

    operators = dict(_OPERATORS)
    if is_distributed():
        from ottava.distributed.fsdp import gathering
        from ottava.distributed.tensor_parallel import sequence

        operators["gathered_values"] = _Route("weight", "handle", 0)
        # An offloaded shard is cast from a copy, whose memory tells nothing.
        intercept(gathering, "pre_all_gather", _Route("shard", "module"))
        for function in (sequence.GatheredInput, sequence.ScatteredOutput):
            for name, route in _PASSES.items():
                intercept(function, name, route)
    for name, route in operators.items():
        packet = getattr(torch.ops.ottava, name)
        wrapper = partial(_Interceptor, parameters=argument_names(packet.default), route=route)
        _installed.callback(wrap_operator(packet, wrapper))


class _Interceptor:
    def __init__(
        self, run: Callable[..., object], parameters: Sequence[str], route: _Route
    ) -> None:
        self._run, self._parameters, self._route = run, parameters, route

    def __hash__(self) -> int:
        return hash(self._run)  # an operator's hash is that of what it calls

    @never_compiled
    def __call__(self, *args: object, **kwargs: object) -> object:
        call = partial(self._run, *args, **kwargs)
        if getattr(_thread, "is_inside", False):
            return call()
        stage, key, derived = self._route
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        checks = _checks.copy()
        for owners, runner in checks.items():
            found = [owners.of(each) for each in _listed(arguments.get(key))]
            if not any(found):
                continue
            try:
                _thread.is_inside = True
                result = runner(found, stage, call)
            finally:
                _thread.is_inside = False
            if derived is not None:
                made = arguments[derived] if isinstance(derived, str) else _listed(result)[derived]
                for each, owner in zip(_listed(made), found, strict=True):
                    owners.link(each, owner)
                follow_hooks(_checks)
            return result
        # With a wrapper or one of the compiler's stand-ins, the real call is still to come.
        if all(is_real(each) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)):
            with _lock:
                for owners in checks:
                    owners.unattributed_calls += 1
        return call()


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]
