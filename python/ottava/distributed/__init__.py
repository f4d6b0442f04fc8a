"""FP8 under torch.distributed: FSDP2, DDP, and tensor and sequence parallelism."""

from ottava.distributed import _fakes  # noqa: F401 (registers the operators' shapes with torch.compile)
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
