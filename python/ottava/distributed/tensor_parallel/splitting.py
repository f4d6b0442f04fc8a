"""Makes PyTorch's parallel styles split a cached or packed weight, and place each shard's dither.

They scatter a weight in a list of lists, where the dispatcher looks for no subclass: the sender
would fail and the other ranks wait for ever. They offer no hook.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ottava._torch.dtensor import local_part, with_local_part
from ottava._torch.modules import own_parameters
from ottava._torch.patches import wrap_splitting
from ottava.nn.linear import Linear
from ottava.weights import Float8Weight


def adapt(parallel: ModuleType) -> None:
    wrap_splitting(parallel, _keeping_mode)


def _keeping_mode(split: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """Makes a style split a weight's values, and give the shard the whole's mode and dither."""

    @wraps(split)
    def apply(style: object, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        held = own_parameters(module).get("weight")
        if isinstance(held, Float8Weight):
            module.weight = nn.Parameter(held.export(), held.requires_grad)
        try:
            split(style, module, device_mesh)
        except BaseException:
            if isinstance(held, Float8Weight):
                module.weight = held
            raise
        shard = own_parameters(module).get("weight")
        if isinstance(module, Linear) and isinstance(shard, DTensor):
            module.change_dither(origin=_origin(shard))
        if isinstance(held, Float8Weight) and isinstance(shard, DTensor):
            spec = held.store.spec
            dither = spec.dither._replace(origin=_origin(shard))
            local = held.holding(local_part(shard).detach(), held.dtype, dither)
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
