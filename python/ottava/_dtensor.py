"""The local parts of DTensors, for code that takes ordinary tensors too."""

from typing import Any

from torch import Tensor


def local_part(tensor: Tensor) -> Tensor:
    """What this process holds, outside autograd: a DTensor's shard, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_part(like: Any, local: Tensor) -> Any:
    """A DTensor with the mesh, placements and shape of `like`."""
    return type(like).from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
