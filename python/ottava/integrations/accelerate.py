"""Accelerate's `device_map` wraps each layer's forward, to move its inputs or fetch its weights."""

from torch import nn

from ottava.conversion import adapters
from ottava.nn import forwards


def register() -> None:
    forwards.harmless_wrappers.append(_only_moves_inputs)
    adapters.layer_obstacles.append(_offloading)


def _only_moves_inputs(layer: nn.Module) -> bool:
    return _offloads(layer) is False and forwards.is_class_forward(layer, "_old_forward")


def _offloading(layer: nn.Module) -> str | None:
    return "is offloaded by a device_map" if _offloads(layer) is True else None


def _offloads(layer: nn.Module) -> bool | None:
    return getattr(vars(layer).get("_hf_hook"), "offload", None)
