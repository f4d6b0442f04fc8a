"""The local parts of DTensors, for code that takes ordinary tensors too."""

from typing import Any

from torch import Tensor


def is_dtensor_type(kind: type) -> bool:
    """Recognises DTensor without importing it, which takes long."""
    return hasattr(kind, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """What this process holds, outside autograd: a DTensor's shard, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local_part(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


def with_local_part(like: Any, local: Tensor) -> Any:
    """A DTensor with the mesh, placements and shape of `like`."""
    return type(like).from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def window(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this process's part, and where it starts."""
    if not is_dtensor_type(type(tensor)):
        return tuple(tensor.shape), (0,) * tensor.ndim
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
