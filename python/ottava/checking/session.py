"""check: a context in which a model's casts and products are compared with a reference."""

import json
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch.distributed as dist
from torch import nn
from typing_extensions import Self

from ottava._checks import require_module
from ottava._ops import ops
from ottava.checking import tracking
from ottava.checking.report import OperandReport, ProductReport, Report
from ottava.layer import Float8Layer
from ottava.recipe import Cast
from ottava.weights.store import Store
from ottava.weights.tensor import Float8Weight

BASELINES = ("cpu", "bf16")

_opening = threading.Lock()


class CheckError(RuntimeError):
    """A cast or a product failed its check."""


def _held_weights(module: nn.Module) -> list[Store]:
    parameters = module.parameters(recurse=False) if isinstance(module, Float8Layer) else ()
    return [weight.store for weight in parameters if isinstance(weight, Float8Weight)]


class _Site:
    """The audit of one module, or of the layers that a fused operator runs together."""

    def __init__(self, owner: "Check", modules: Sequence[nn.Module]) -> None:
        self._names = [owner._names.get(module, "(outside the model)") for module in modules]
        layer = next((m for m in modules[0].modules() if isinstance(m, Float8Layer)), None)
        self._recipe = None if layer is None else layer.recipe
        text = self._recipe.text if self._recipe else ""
        self._shown = modules if all(map(_held_weights, modules)) else ()
        unquantised = owner._against == "bf16"
        has_peers = dist.is_available() and dist.is_initialized()
        self.handle: int = ops.audit_open(
            text, unquantised, owner._tolerance, has_peers, bool(self._shown)
        )

    def show_weights(self) -> None:
        """Casts cached and packed weights again, so that the audit knows what their codes lose."""
        for index, module in enumerate(self._shown):
            for store in _held_weights(module):
                values, cast = store.exact(), Cast.parse(store.layout.cast)
                if store.mode == "packed":
                    cast = replace(cast, scale="pow2")
                ops.audit_attach(self.handle, index)
                ops.quantize(values, cast.text, False, True, True, None, None)
                ops.audit_attach(self.handle)

    def raise_fault(self) -> None:
        index, fault = ops.audit_take_fault(self.handle) if self.handle else (0, None)
        if fault:
            name = self._names[index] if 0 <= index < len(self._names) else " or ".join(self._names)
            if "grad_" in fault and fault.endswith("is infinite"):
                fault += ". If a GradScaler is at work, check once its scale has settled"
            raise CheckError(f"layer {name}, recipe {self._recipe}, {fault}")

    def findings(self) -> list[dict[str, Any]]:
        return [
            {"layer": name, "recipe": self._recipe, **entry}
            for index, name in enumerate(self._names)
            for entry in json.loads(ops.audit_findings(self.handle, index))
        ]

    def close(self) -> None:
        ops.audit_close(self.handle)
        self.handle = 0


class Check:
    """What `ottava.check` returns. Each `with` block starts its report afresh."""

    def __init__(self, model: nn.Module, against: str, tolerance: float | None) -> None:
        self._model = model
        self._against = against
        self._tolerance = tolerance
        self._names: dict[nn.Module, str] = {}
        self._sites: dict[tuple[nn.Module, ...], _Site] = {}
        self._last = Report(against, (), ())

    def __enter__(self) -> Self:
        self._names = {module: name or "(root)" for name, module in self._model.named_modules()}
        tracking.track(self._names, self._site)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        tracking.untrack(self._names)
        self._last = self._read()
        sites, self._sites, self._names = self._sites.values(), {}, {}
        try:
            if error is None:
                for site in sites:
                    site.raise_fault()
        finally:
            for site in sites:
                site.close()
        if error is None and not self._last.products:
            warnings.warn("ottava.check saw no FP8 product: call model(x) inside it", stacklevel=2)

    def report(self) -> Report:
        """What was measured so far, or in the last block: also after a CheckError."""
        return self._read() if self._names else self._last

    def _read(self) -> Report:
        found = [entry for site in list(self._sites.values()) for entry in site.findings()]
        return Report(
            self._against,
            tuple(OperandReport(**entry) for entry in found if "operand" in entry),
            tuple(ProductReport(**entry) for entry in found if "product" in entry),
        )

    def _site(self, modules: Sequence[nn.Module]) -> _Site:
        key = tuple(modules)
        with _opening:
            if key not in self._sites:
                self._sites[key] = _Site(self, key)
            return self._sites[key]


def check(model: nn.Module, against: str = "cpu", *, tolerance: float | None = None) -> Check:
    """A context manager that checks every cast and product of a model.

    Results are those of eager mode, bit for bit: torch.compile is set aside inside the block.

    A code or scale that differs from the CPU reference's, a product past the tolerance, a NaN or
    an infinity raises CheckError. `report()` on the result tells what each layer loses to FP8.

    Args:
        model: a converted model. Call it, or its modules, inside the block.
        against: "cpu" compares products with a double-precision product of the same FP8 operands,
            and finds faults. "bf16" does so too, but reports their error against the product of
            the unquantised operands, which is what FP8 costs.
        tolerance: the largest relative error of a product, by norm. The default against "cpu" is
            what rounding explains; against "bf16" there is none.
    """
    require_module(model, "check")
    if against not in BASELINES:
        raise ValueError(f"against must be one of {BASELINES}, not {against!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number from 0 up, not {tolerance!r}")
    if not any(isinstance(module, Float8Layer) for module in model.modules()):
        raise ValueError("this model has no FP8 layer to check; call ottava.convert first")
    return Check(model, against, None if tolerance is None else float(tolerance))
