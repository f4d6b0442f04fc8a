"""What convert needs to know of transformers and PEFT, without importing them."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ottava.foreign import is_foreign
from ottava.functional import linear
from ottava.layer import Float8Layer

_HEAD_NAMES = ("classifier", "score", "classification_head", "qa_outputs")
_ROUTER_NAMES = ("gate", "wg", "shared_expert_gate")


class Conv1D(Float8Layer):
    """The FP8 form of GPT-2's Conv1D: a linear layer whose weight is stored as [in, out]."""

    is_transposed = True
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if is_foreign(self.weight):
            return super().forward(x)  # type: ignore[no-any-return]  # transformers' own
        return linear(x, self.weight, self.bias, self.running_recipe, self.state_on(x.device), True)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, recipe={self.recipe})"


def conv1d_class() -> type[nn.Module] | None:
    """transformers' Conv1D. No model can hold one before its module is imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_experts(original: type[nn.Module]) -> bool:
    """Whether a class is one of transformers' experts with exchangeable implementations."""
    return any(map(_dispatches_experts, original.__mro__))


def has_experts_forward(layer: nn.Module) -> bool:
    """Whether no subclass has given such experts a meaning that their attributes do not tell."""
    return _dispatches_experts(type(layer))


def _dispatches_experts(original: type) -> bool:
    return _is_from_moe(getattr(original, "forward", None))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_usual_gate(experts_class: Any) -> bool:
    """Whether its `_apply_gate` is transformers' default: act_fn(first half) * second half."""
    method = experts_class._apply_gate
    return _is_from_moe(method) and method.__name__ == "_default_apply_gate"


def _is_from_moe(function: Any) -> bool:
    scope = getattr(function, "__globals__", {})
    return bool(scope.get("__name__") == "transformers.integrations.moe")


def stacked_weights(layer: nn.Module) -> tuple[str, ...]:
    """The 3-D parameters of any module that calls itself experts."""
    if not (type(layer).__name__.endswith("Experts") or is_experts(type(layer))):
        return ()
    return tuple(name for name, p in layer.named_parameters(recurse=False) if p.ndim == 3)


def uncalled_layers(module: nn.Module) -> list[nn.Module]:
    """The children whose weights one of transformers' modules multiplies by itself."""
    is_mamba = any(
        cls.__module__.startswith("transformers.") and cls.__name__.endswith("MambaMixer")
        for cls in type(module).__mro__
    )
    return [child for name, child in module.named_children() if is_mamba and name == "dt_proj"]


def sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Heads and routers, whose errors go straight into a softmax, and adapters, which are tiny."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        for part, reason in _sensitive_parts(module):
            found.update(dict.fromkeys(part.modules(), reason))
    return found


def _sensitive_parts(module: Any) -> Iterator[tuple[nn.Module, str]]:
    adapter_names = getattr(type(module), "adapter_layer_names", ())
    yield from (
        (part, "adapter") for name, part in module.named_children() if name in adapter_names
    )
    if not _is_pretrained(module):
        return
    if (head := module.get_output_embeddings()) is not None:
        yield head, "output head"
    body = getattr(module, "base_model", module)
    for name, child in module.named_children():
        holds_body = any(part is body or _is_pretrained(part) for part in child.modules())
        if name in _HEAD_NAMES or (body is not module and not holds_body):
            yield child, "output head"
    for path, part in module.named_modules():
        name = path.rpartition(".")[2]
        if name in _ROUTER_NAMES or "router" in name.split("_"):
            yield part, "router"


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")
