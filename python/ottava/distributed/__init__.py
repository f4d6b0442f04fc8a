"""FP8 under torch.distributed: FSDP2, DDP, and tensor and sequence parallelism."""

from typing import TYPE_CHECKING

from ottava import _hooks

if TYPE_CHECKING:
    from ottava.distributed.attachment import attach
    from ottava.distributed.checkpoint.folder import load, save
    from ottava.distributed.tensor_parallel.overlap import all_gather_matmul, matmul_reduce_scatter
    from ottava.distributed.tensor_parallel.styles import ColwiseParallel, RowwiseParallel
else:
    __getattr__, __dir__ = _hooks.lazy_names(
        __name__,
        {"attach": "attachment"}
        | dict.fromkeys(("load", "save"), "checkpoint.folder")
        | dict.fromkeys(("all_gather_matmul", "matmul_reduce_scatter"), "tensor_parallel.overlap")
        | dict.fromkeys(("ColwiseParallel", "RowwiseParallel"), "tensor_parallel.styles"),
    )

__all__ = [
    "ColwiseParallel",
    "RowwiseParallel",
    "all_gather_matmul",
    "attach",
    "load",
    "matmul_reduce_scatter",
    "save",
]
