"""GPT-2's Conv1D and transformers' experts as FP8 layers."""

import sys
from typing import Any

from torch import Tensor, nn

from ottava._torch.compiler import constant_when_compiled
from ottava.conversion import adapters
from ottava.experts.layers import RoutedExperts
from ottava.nn.foreign import is_foreign
from ottava.nn.functional import linear
from ottava.nn.layer import Float8Layer


class Conv1D(Float8Layer):
    """GPT-2's Conv1D in FP8: a linear layer whose weight is stored as [in, out]."""

    is_transposed = True
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if is_foreign(self.weight):
            return super().forward(x)  # type: ignore[no-any-return]  # transformers' own
        return linear(x, self.weight, self.bias, self.running_recipe, self.state_on(x.device), True)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, recipe={self.recipe})"


class Experts(RoutedExperts):
    """transformers' experts with exchangeable implementations, in FP8."""

    def _has_usual_gate(self) -> bool:
        return _has_default_gate(type(self))


def register() -> None:
    adapters.adapters += [
        adapters.Adapter(_is_conv1d, Conv1D, lambda cls: cls.forward is _conv1d_class().forward),
        # A subclass's own forward may give experts a meaning that their attributes do not tell.
        adapters.Adapter(_is_experts, Experts, _has_moe_forward),
    ]
    adapters.weight_finders.append(_stacked_weights)
    adapters.layer_obstacles.append(_expert_parallelism)


def _conv1d_class() -> Any:
    """transformers' Conv1D, or None until that is imported, when no model can hold one."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_conv1d(cls: type) -> bool:
    return (conv1d := _conv1d_class()) is not None and issubclass(cls, conv1d)


def _is_experts(cls: type) -> bool:
    return any(map(_has_moe_forward, cls.__mro__))


def _has_moe_forward(cls: type) -> bool:
    return _is_from_moe(getattr(cls, "forward", None))


def _expert_parallelism(layer: nn.Module) -> str | None:
    is_parallel = getattr(layer, "_is_expert_parallel", False)
    return "is under transformers' expert parallelism" if is_parallel else None


@constant_when_compiled
def _has_default_gate(cls: type) -> bool:
    method: Any = getattr(cls, "_apply_gate", None)
    return _is_from_moe(method) and method.__name__ == "_default_apply_gate"


def _is_from_moe(function: object) -> bool:
    scope = getattr(function, "__globals__", {})
    return bool(scope.get("__name__") == "transformers.integrations.moe")


def _stacked_weights(layer: nn.Module) -> tuple[str, ...]:
    """The 3-D parameters of any module that calls itself experts."""
    if not (type(layer).__name__.endswith("Experts") or _is_experts(type(layer))):
        return ()
    return tuple(name for name, p in layer.named_parameters(recurse=False) if p.ndim == 3)
