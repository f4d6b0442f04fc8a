"""The messages that ranks exchange."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def as_group(group: object) -> dist.ProcessGroup:
    """Resolves a `group` argument: a process group, a one-dimensional mesh, or None for all."""
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    if group is None:
        group = dist.group.WORLD
    elif isinstance(group, DeviceMesh):
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
    return group


class Exchange:
    """Every rank sends a chunk to every other, in rounds that overlap with computation.

    In round k a rank sends to the one k places after it, and receives from the one k before.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self._pending: dict[int, tuple[list[dist.Work], Sequence[Tensor]]] = {}

    def rounds(self) -> Iterator[tuple[int, int]]:
        """The destination and the source of each round."""
        for step in range(1, self.size):
            yield (self.rank + step) % self.size, (self.rank - step) % self.size

    def start(
        self, destination: int, sent: Sequence[Tensor], source: int, received: Iterable[Tensor]
    ) -> None:
        """Starts one round. Its tensors must be contiguous: they go as bytes, as gloo lacks FP8."""
        messages = [
            dist.P2POp(op, tensor.view(-1).view(torch.uint8), group=self.group, group_peer=peer)
            for op, peer, tensors in (
                (dist.isend, destination, sent),
                (dist.irecv, source, received),
            )
            for tensor in tensors
            if tensor.numel()
        ]
        self._pending[source] = dist.batch_isend_irecv(messages) if messages else [], sent

    def arrivals(self) -> Iterator[int]:
        """Yields this rank, and then each source once its chunk is here."""
        yield self.rank
        for _, source in self.rounds():
            works, _ = self._pending.pop(source, ([], ()))
            for work in works:
                work.wait()
            yield source

    def wait(self) -> None:
        for _ in self.arrivals():
            pass
