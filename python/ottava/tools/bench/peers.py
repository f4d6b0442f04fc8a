"""torchao's counterparts of our casts and layers. Each imports torchao only when it is called."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ottava.recipe import Cast
from ottava.tools.bench.case import Unavailable

NO_COUNTERPART = "torchao has no counterpart"


def torchao_cast(cast: Cast) -> Callable[[Tensor], object]:
    """Return torchao's function for the same cast, in one layout."""
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    if cast.format == "hif8" or cast.scale == "delayed":
        raise Unavailable(NO_COUNTERPART)
    dtype = torch.float8_e4m3fn if cast.format == "e4m3" else torch.float8_e5m2
    whole = partial(
        hp_tensor_to_float8_dynamic, float8_dtype=dtype, linear_mm_config=LinearMMConfig()
    )
    match cast.block:
        case None:
            return whole
        case (1, -1):
            return partial(
                whole,
                scaling_granularity=ScalingGranularity.AXISWISE,
                axiswise_dim=-1,
                round_scales_to_power_of_2=True,
            )
        case (1 | 128 as rows, 128):
            from torchao.prototype.blockwise_fp8_training import kernels

            if rows == 1:
                return lambda x: kernels.torch_blockwise_scale_act_quant_lhs(x.contiguous())
            return lambda x: kernels.torch_blockwise_scale_weight_quant(x.contiguous())
        case (1, 32):
            from torchao.prototype.mx_formats.config import ScaleCalculationMode
            from torchao.prototype.mx_formats.mx_tensor import to_mx

            return lambda x: to_mx(x.contiguous(), dtype, 32, ScaleCalculationMode.RCEIL)
    raise Unavailable(NO_COUNTERPART)


def torchao_linear(layer: nn.Linear, recipe: str) -> nn.Module:
    """Return torchao's layer over the same weight; it emulates what the device cannot do."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    device = layer.weight.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    peer: nn.Module
    match recipe:
        case "tensorwise" | "rowwise":
            native = capability >= (8, 9)
            config = Float8LinearConfig.from_recipe_name(recipe)
            config = replace(config, emulate=not native, pad_inner_dim=native)
            peer = convert_to_float8_training(layer, config=config)
        case "blockwise":
            if capability < (9, 0):
                raise Unavailable("torchao's blockwise layer needs a Hopper GPU")
            from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

            peer = Float8BlockwiseLinear.from_float(layer)
        case "mxfp8":
            from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
            from torchao.quantization.quantize_.common import KernelPreference

            kernels = KernelPreference.AUTO if capability >= (10, 0) else KernelPreference.EMULATED
            peer = MXFP8Linear(1, 1, bias=False, kernel_preference=kernels)
            peer.weight, peer.bias = layer.weight, layer.bias
        case _:
            raise Unavailable(NO_COUNTERPART)
    return peer


def torchao_model(model: nn.Module, recipe: str) -> nn.Module:
    """Replace each of a model's linear layers with torchao's, and return the model."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, torchao_linear(layer, recipe))
    return model
