"""The styles that `parallelize_module` takes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, parallel

from ottava._dtensor import with_local_part
from ottava.linear import Linear
from ottava.weights import Float8Weight


class ColwiseParallel(parallel.ColwiseParallel):
    """Splits a layer by output features; takes the arguments of PyTorch's style of this name.

    With `input_layouts=Shard(d)` on an axis of tokens, an FP8 layer gathers its input in FP8
    while it multiplies. Other modules are treated as PyTorch's style treats them.
    """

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
        return super()._apply(module, device_mesh)


def _keeping_mode(split: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """Makes a style split a weight's values, and hold and round its part as the whole was."""

    @wraps(split)
    def apply(style: object, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        held = module._parameters.get("weight")
        if isinstance(held, Float8Weight):
            module.weight = nn.Parameter(held.export(), held.requires_grad)
        try:
            split(style, module, device_mesh)
        except BaseException:
            if isinstance(held, Float8Weight):
                module.weight = held
            raise
        shard = module._parameters.get("weight")
        if isinstance(module, Linear) and isinstance(shard, DTensor):
            module.set_dither(module._dither._replace(origin=_origin(shard)))
        if isinstance(held, Float8Weight) and isinstance(shard, DTensor):
            layout = held.store.layout
            dither = layout.dither._replace(origin=_origin(shard))
            local = held.holding(shard._local_tensor.detach(), held.dtype, dither)
            module.weight = nn.Parameter(with_local_part(shard, local), held.requires_grad)
        return module

    return apply


def _origin(weight: DTensor) -> tuple[int, int]:
    """Where this rank's shard starts in a matrix on a one-dimensional mesh."""
    mesh, origin = weight.device_mesh, [0, 0]
    if isinstance(placement := weight.placements[0], Shard) and weight.ndim == 2:
        origin[placement.dim] = (
            -(-weight.shape[placement.dim] // mesh.size()) * mesh.get_local_rank()
        )
    return origin[0], origin[1]


# These scatter a weight in a list of lists, where the dispatcher looks for no subclass: the sender
# would fail and the other ranks wait for ever. They offer no hook.
for _style in (parallel.ColwiseParallel, parallel.RowwiseParallel):
    _style._apply = _keeping_mode(_style._apply)  # type: ignore[method-assign]
