"""FP8 under torch.distributed: FSDP2, DDP, and tensor and sequence parallelism."""

from ottava.distributed import _fakes, broadcast  # noqa: F401 (both only register with torch)
from ottava.distributed.attachment import attach
from ottava.distributed.checkpoint import load, save
from ottava.distributed.products import all_gather_matmul, matmul_reduce_scatter
from ottava.distributed.styles import ColwiseParallel, RowwiseParallel

__all__ = [
    "ColwiseParallel",
    "RowwiseParallel",
    "all_gather_matmul",
    "attach",
    "load",
    "matmul_reduce_scatter",
    "save",
]
