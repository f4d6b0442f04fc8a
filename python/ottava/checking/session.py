"""check: a context in which a model's casts and GEMMs are compared with a reference."""

import json
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from typing_extensions import Self

from ottava._ops import ops
from ottava._ops.layout import WEIGHT
from ottava._torch.process_groups import is_distributed
from ottava.checking import tracking
from ottava.checking.owners import SHARING, Owner, Owners
from ottava.checking.report import OperandReport, ProductReport, Report
from ottava.nn.checks import require_module
from ottava.nn.layer import Float8Layer
from ottava.recipe import Cast, Recipe
from ottava.weights.store import Store
from ottava.weights.tensor import Float8Weight

BASELINES = ("cpu", "bf16")

_UNREPORTED = -1  # a layer's number for casts that are only checked


class CheckError(RuntimeError):
    """A cast or a GEMM failed its check."""


class Check:
    """What `ottava.check` returns. Each `with` block starts its report afresh."""

    def __init__(
        self, model: nn.Module, against: str, tolerance: float | None, scales_loss: bool
    ) -> None:
        self._model = model
        self._against = against
        self._tolerance = tolerance
        self._scales_loss = scales_loss
        self._owners: Owners | None = None
        # The core's audit of each layer, or of the layers that a fused operator runs together.
        self._audits: dict[tuple[tuple[str, ...], Recipe], int] = {}
        self._lock = threading.Lock()
        self._last = Report(against, (), ())

    def __enter__(self) -> Self:
        owners = Owners(self._model)
        if unseen := ", ".join(owner.name for owner in owners.all if owner.weight is None):
            warnings.warn(f"ottava.check skips parametrised weights: {unseen}", stacklevel=2)
        tracking.track(owners, self._run)
        self._owners = owners
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        assert self._owners is not None
        tracking.untrack(self._owners)
        self._last, self._owners = self._read(self._owners), None
        while self._audits:
            ops.audit_close(self._audits.popitem()[1])
        if error is None and not self._last.products:
            warnings.warn(
                "ottava.check saw no FP8 product: run the model inside it, and not by replaying a "
                'CUDA graph, as mode="reduce-overhead" does',
                stacklevel=2,
            )

    def report(self) -> Report:
        """What was measured so far, or in the last block: also after a CheckError."""
        return self._read(self._owners) if self._owners else self._last

    def _read(self, owners: Owners) -> Report:
        found = [
            {"layer": name, "recipe": recipe, **entry}
            for (names, recipe), audit in self._audits.copy().items()
            for index, name in enumerate(names)
            for entry in json.loads(ops.audit_findings(audit, index))
        ]
        operands = [OperandReport(**entry) for entry in found if "operand" in entry]
        products = [ProductReport(**entry) for entry in found if "product" in entry]
        seen = {name for row in products for name in (row.layer, *row.layer.split(SHARING))}
        unseen = dict.fromkeys(owner.name for owner in owners.all if owner.name not in seen)
        return Report(self._against, operands, products, list(unseen), owners.unattributed_calls)

    def _audit(self, names: tuple[str, ...], recipe: Recipe) -> int:
        with self._lock:
            if (names, recipe) not in self._audits:
                has_peers = is_distributed()
                self._audits[names, recipe] = ops.audit_open(
                    recipe.text, self._against == "bf16", self._tolerance, has_peers,
                    self._scales_loss,
                )  # fmt: skip
            return self._audits[names, recipe]

    def _run(
        self, owners: Sequence[Owner | None], stage: tracking.Stage, call: Callable[[], object]
    ) -> object:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "ottava.check reads results on the host, which a CUDA graph cannot capture: check "
                'a step outside the graph, or compile without mode="reduce-overhead"'
            )
        names = tuple(owner.name if owner else "(outside the model)" for owner in owners)
        recipe = next(filter(None, owners)).layer.recipe
        audit = self._audit(names, recipe)
        try:
            for index, owner in enumerate(owners if stage == "forward" else ()):
                if owner and isinstance(weight := owner.weight, Float8Weight):
                    _show_weight(weight.store, audit, index)
            ops.audit_attach(audit, _UNREPORTED if stage == "weight" else None)
            result = call()
        finally:
            ops.audit_attach(0)
        index, fault = ops.audit_take_fault(audit)
        if not fault:
            return result
        if not self._scales_loss and "grad_" in fault and fault.endswith(("infinite", "NaN")):
            fault += ". If a GradScaler is at work, give it to check as scaler="
        raise CheckError(f"layer {names[index]}, recipe {recipe}, {fault}")


def _show_weight(store: Store, audit: int, index: int) -> None:
    """Casts a cached or packed weight again, so that the audit knows what its codes lose."""
    spec = store.spec
    cast = spec.dither.added_to(_as_packed(spec.cast) if store.mode == "packed" else spec.cast)
    values = store.exact()
    ops.audit_attach(audit, index)
    ops.cast_operand(values, f"none {cast} none", WEIGHT, None, True, True, False, None, None)


@cache  # torch 2.11 leaks the string that an operator returns for each new Cast
def _as_packed(cast: str) -> str:
    return replace(Cast.parse(cast), scale="pow2").text


def check(
    model: nn.Module,
    against: str = "cpu",
    *,
    tolerance: float | None = None,
    scaler: GradScaler | None = None,
) -> Check:
    """A context manager that checks every cast and GEMM of a model, eager or compiled.

    It changes no result, and compiled code is not compiled again.

    A code or scale that differs from the CPU reference's, a GEMM past the tolerance, a NaN or
    an infinity raises CheckError. `report()` on the result tells what each layer loses to FP8.

    Args:
        model: a converted model. Run it, or its modules, inside the block.
        against: "cpu" compares each GEMM with a double-precision one of the same FP8 operands,
            and finds faults. "bf16" does so too, but reports the error against a GEMM of
            the unquantised operands, which is what FP8 costs.
        tolerance: the largest relative error of a GEMM, by norm. The default against "cpu" is
            what rounding explains; against "bf16" there is none.
        scaler: the GradScaler that scales the loss. If it is enabled, a gradient may overflow.
            That is counted, and must reach the layer's results so that the step is skipped.
    """
    require_module(model, "check")
    if against not in BASELINES:
        raise ValueError(f"against must be one of {BASELINES}, not {against!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number from 0 up, not {tolerance!r}")
    if not isinstance(scaler, GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    if not any(isinstance(module, Float8Layer) for module in model.modules()):
        raise ValueError("this model has no FP8 layer to check; call ottava.convert first")
    bound = None if tolerance is None else float(tolerance)
    return Check(model, against, bound, scaler is not None and scaler.is_enabled())
