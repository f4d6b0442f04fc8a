"""When modules may be skipped for a fused operator. Asked on every call, as models are edited."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from ottava._autograd import is_exporting
from ottava._ops import FLOAT_DTYPES
from ottava.foreign import is_foreign
from ottava.forwards import has_own_forward
from ottava.functional import output_dtype
from ottava.fused.functional import Norm
from ottava.fused.known import kind_of
from ottava.linear import Linear


def is_watched(module: nn.Module, except_from: str | None = None) -> bool:
    """Whether calling a module does more than its class's forward, but for some forward hooks."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    for hook in module._forward_hooks.values():
        if except_from is None or getattr(hook, "__module__", None) != except_from:
            return True
    return has_own_forward(module)


def all_are_watched() -> bool:
    """Whether a global hook expects to see every module."""
    return bool(
        hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_backward_pre_hooks
        or hooks._global_backward_hooks
    )


def is_local(tensor: Tensor) -> bool:
    """Whether this is a dense floating tensor, and no wrapper such as a DTensor."""
    if is_exporting():  # an exported program would lack the fused backward pass
        return False
    plain = not hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested
    return plain and tensor.ndim > 0 and tensor.dtype in FLOAT_DTYPES


def are_local(input: Tensor, layers: Sequence[Any]) -> bool:
    """Whether nothing is sharded right now; FSDP2 has gathered its weights by the time they run."""
    return is_local(input) and not any(hasattr(layer.weight, "device_mesh") for layer in layers)


def layers_obstacle(layers: Sequence[Any]) -> str | None:
    """Why these layers cannot run as one operator, if they cannot."""
    if all_are_watched():
        return "a global module hook is set"
    for layer in layers:
        if not isinstance(layer, Linear) or type(layer).forward is not Linear.forward:
            return "a layer of its group is wrapped, or not in FP8"
        if is_foreign(layer._parameters.get("weight")):
            return "a layer of its group holds another library's weight"
        if is_watched(layer):
            return "a layer of its group has a hook, or a forward of its own"
        if layer.running_recipe.text != layers[0].running_recipe.text:
            return "the layers of its group differ in recipe"
    return None


def activation_of(module: Any) -> str | None:
    """The name under which the gate kernel knows this activation, if it can stand in for it."""
    if not isinstance(module, nn.Module) or is_watched(module):
        return None
    kind: str | None = kind_of(type(module))
    if kind == "gelu":
        return "gelu_tanh" if module.approximate == "tanh" else None
    return kind if kind in ("silu", "gelu_tanh") else None


def torch_norm(module: Any, input: Tensor) -> Norm:
    """What an nn.RMSNorm computes."""
    epsilon = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    return Norm(module.weight, float(epsilon), 0.0, input.dtype)


def norm_of(module: Any, input: Tensor, for_layers: bool = False) -> Norm | None:
    """What a norm computes on this input, if the norm kernel can stand in for it.

    One whose output goes only into layers writes it in their precision, as autocast would.
    """
    kind = kind_of(type(module))
    if kind not in ("torch norm", "llama norm", "gemma norm"):
        return None
    weight = module.weight
    if is_watched(module) or not is_local(input) or not (weight is None or is_local(weight)):
        return None
    if tuple(module.normalized_shape if weight is None else weight.shape) != input.shape[-1:]:
        return None
    if kind == "torch norm":
        norm = torch_norm(module, input)
    elif kind == "gemma norm":
        norm = Norm(weight, float(module.eps), 1.0, input.dtype)
    else:
        dtype = input.dtype if input.dtype == weight.dtype else torch.float32
        norm = Norm(weight, float(module.variance_epsilon), 0.0, dtype)
    device = input.device.type
    if for_layers and device != "meta" and torch.is_autocast_enabled(device):
        return Norm(norm.weight, norm.epsilon, norm.offset, output_dtype(input))
    return norm
