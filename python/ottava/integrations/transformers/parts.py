"""The parts of transformers' models that `convert` leaves in high precision."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ottava.conversion import adapters

_HEAD_NAMES = ("classifier", "score", "classification_head", "qa_outputs")
_ROUTER_NAMES = ("gate", "wg", "shared_expert_gate")


def register() -> None:
    adapters.uncalled_finders.append(_uncalled_layers)
    adapters.sensitive_finders.append(_heads_and_routers)


def _uncalled_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Finds Mamba's `dt_proj`, whose weight the mixer multiplies by without calling the layer."""
    is_mamba = any(
        cls.__module__.startswith("transformers.") and cls.__name__.endswith("MambaMixer")
        for cls in type(module).__mro__
    )
    for name, child in module.named_children():
        if is_mamba and name == "dt_proj":
            yield child, f"{type(module).__name__} never calls it"


def _heads_and_routers(module: Any) -> Iterator[tuple[nn.Module, str]]:
    """Finds output heads and routers, whose errors would go straight into a softmax."""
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
