"""When modules may be skipped for a fused operator. Asked on every call, as models are edited."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.compiler import is_exporting
from ottava._torch.dtensor import is_dtensor_type
from ottava._torch.modules import forward_hooks, has_global_hooks, has_other_hooks, own_parameters
from ottava.fused.functional import Norm
from ottava.fused.registry import Activation, RMSNorm, meaning_of, read_only_hooks
from ottava.nn.autograd import output_dtype
from ottava.nn.foreign import is_foreign
from ottava.nn.forwards import has_own_forward
from ottava.nn.linear import Linear


def is_watched(module: nn.Module, allow_readers: bool = False) -> bool:
    """Whether calling a module does more than its class's forward, and any `read_only_hooks`."""
    for hook in forward_hooks(module):
        if not allow_readers or getattr(hook, "__module__", None) not in read_only_hooks:
            return True
    return has_other_hooks(module) or has_own_forward(module)


def is_local(tensor: Tensor) -> bool:
    """Whether this is a dense floating tensor, and no wrapper such as a DTensor."""
    if is_exporting():  # an exported program would lack the fused backward pass
        return False
    plain = not hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested
    return plain and tensor.ndim > 0 and tensor.dtype in FLOAT_DTYPES


def are_local(input: Tensor, layers: Sequence[Any]) -> bool:
    """Whether nothing is sharded right now; FSDP2 has gathered its weights by the time they run."""
    return is_local(input) and not any(is_dtensor_type(type(layer.weight)) for layer in layers)


def layers_obstacle(layers: Sequence[Any]) -> str | None:
    """Why these layers cannot run as one operator, if they cannot."""
    if has_global_hooks():
        return "a global module hook is set"
    for layer in layers:
        if not isinstance(layer, Linear) or type(layer).forward is not Linear.forward:
            return "a layer of its group is wrapped, or not in FP8"
        if is_foreign(own_parameters(layer).get("weight")):
            return "a layer of its group holds another library's weight"
        if is_watched(layer):
            return "a layer of its group has a hook, or a forward of its own"
        if layer.running_recipe.text != layers[0].running_recipe.text:
            return "the layers of its group differ in recipe"
    return None


def activation_of(module: object) -> str | None:
    """The name under which the gate kernel knows this activation, if it can stand in for it."""
    if not isinstance(module, nn.Module) or is_watched(module):
        return None
    meaning = meaning_of(type(module))
    return meaning.name(module) if isinstance(meaning, Activation) else None


def norm_of(module: Any, input: Tensor, for_layers: bool = False) -> Norm | None:
    """What a norm computes on this input, if the norm kernel can stand in for it.

    One whose output goes only into layers writes it in their precision, as autocast would.
    """
    meaning = meaning_of(type(module))
    if not isinstance(meaning, RMSNorm):
        return None
    weight = module.weight
    if is_watched(module) or not is_local(input) or not (weight is None or is_local(weight)):
        return None
    if tuple(module.normalized_shape if weight is None else weight.shape) != input.shape[-1:]:
        return None
    norm = meaning.read(module, input)
    device = input.device.type
    if for_layers and device != "meta" and torch.is_autocast_enabled(device):
        return Norm(norm.weight, norm.epsilon, norm.offset, output_dtype(input))
    return norm
