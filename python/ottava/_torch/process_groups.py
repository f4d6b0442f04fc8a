"""What layers and optimizers must know of process groups, and the private members of those."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    return is_distributed() and dist.get_world_size() > 1


def reachable(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The tensor, or a copy on the GPU if it is on the host and the group has only NCCL."""
    # Not by the back end's name, which is "undefined" after a bare init_process_group().
    devices = group._device_types
    return values.to(devices[0].type) if values.is_cpu and values.device not in devices else values


def take_largest(values: Tensor, group: dist.ProcessGroup) -> None:
    """All-reduces amaxes or scales as integers, since then NaN wins on every back end."""
    if group.size() > 1:
        bits = values.view(torch.int32 if values.dtype == torch.float32 else torch.uint8)
        dist.all_reduce(bits, dist.ReduceOp.MAX, group)


def has_comm_hook(ddp: Any, hook: object) -> bool:
    return any(each is hook for each, _ in ddp._comm_hooks)


class Backend:
    """What runs a group's collectives on one device."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        backend: Any = group._get_backend(device)
        self._backend = getattr(backend, "wrapped_pg", backend)

    def operation_count(self) -> int | None:
        """None for a back end that counts nothing, such as the fake one for dry runs."""
        try:
            return int(self._backend._get_sequence_number_for_group())
        except RuntimeError:
            return None

    def timeout_seconds(self) -> float:
        return float(self._backend.options._timeout.total_seconds())
