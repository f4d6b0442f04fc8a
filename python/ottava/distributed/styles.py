"""The styles that `parallelize_module` takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, parallel

from ottava.linear import Linear
from ottava.weights import Float8Weight


class ColwiseParallel(parallel.ColwiseParallel):
    """Splits a layer by output features; takes the arguments of PyTorch's style of this name.

    With `input_layouts=Shard(d)` on an axis of tokens, an FP8 layer gathers its input in FP8
    while it multiplies. Other modules are treated as PyTorch's style treats them.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return _keeping_mode(super()._apply, module, device_mesh)

    @staticmethod
    def _prepare_input_fn(
        input_layouts: tuple[Placement, ...],
        desired_input_layouts: tuple[Placement, ...],
        mod: nn.Module,
        inputs: tuple[Tensor, ...],
        device_mesh: DeviceMesh,
    ) -> Any:
        if isinstance(mod, Linear):
            desired_input_layouts = input_layouts  # the layer gathers
        return parallel.ColwiseParallel._prepare_input_fn(
            input_layouts, desired_input_layouts, mod, inputs, device_mesh
        )


class RowwiseParallel(parallel.RowwiseParallel):
    """Splits a layer by input features; takes the arguments of PyTorch's style of this name.

    With `output_layouts=Shard(d)` on an axis of tokens, an FP8 layer scatters its output while it
    multiplies, and gathers the gradient in FP8. Other modules are treated as PyTorch's style
    treats them.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        vars(module)["_output_placement"] = self.output_layouts[0]
        return _keeping_mode(super()._apply, module, device_mesh)


def _keeping_mode(
    split: Callable[[nn.Module, DeviceMesh], nn.Module], module: nn.Module, mesh: DeviceMesh
) -> nn.Module:
    """Splits the values of a cached or packed weight, and holds this rank's part in its mode."""
    held = module._parameters.get("weight")
    if not isinstance(held, Float8Weight):
        return split(module, mesh)
    module.weight = nn.Parameter(held.export(), held.requires_grad)
    try:
        split(module, mesh)
    except BaseException:
        module.weight = held
        raise
    shard = module.weight
    assert isinstance(shard, DTensor)
    local = held.holding(shard._local_tensor.detach().to(held.dtype))
    shard = DTensor.from_local(
        local, mesh, shard.placements, shape=shard.shape, stride=shard.stride()
    )
    module.weight = nn.Parameter(shard, held.requires_grad)
    return module
