"""Which `forward` a module runs: its class's, its own, or Accelerate's wrapper around one."""

from torch import nn


def has_own_forward(module: nn.Module) -> bool:
    """Whether this module's `forward` was replaced. A removed device hook leaves its class's."""
    return "forward" in module.__dict__ and not is_class_forward(module, "forward")


def has_device_hook(layer: nn.Module) -> bool:
    """Whether the layer's `forward` is only the wrapper with which a `device_map` moves inputs."""
    return _offloads(layer) is False and is_class_forward(layer, "_old_forward")


def is_offloaded(layer: nn.Module) -> bool:
    """Whether Accelerate fetches the layer's weights for each call."""
    return _offloads(layer) is True


def _offloads(layer: nn.Module) -> bool | None:
    return getattr(vars(layer).get("_hf_hook"), "offload", None)


def is_class_forward(module: nn.Module, name: str) -> bool:
    """Whether the module's own attribute of this name is its class's `forward`, bound to it."""
    method = module.__dict__.get(name)
    is_own = getattr(method, "__self__", None) is module
    return is_own and getattr(method, "__func__", None) is type(module).forward
