"""attach: tells a model and its optimizer which ranks they work with."""

import torch
import torch.distributed as dist
from torch import nn

from ottava import delayed
from ottava.distributed import fsdp
from ottava.distributed.collectives import as_group

GATHER_MODES = ("on-demand", "all")


def attach(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    group: dist.ProcessGroup | dist.DeviceMesh | None = None,
    *,
    gather: str = "on-demand",
) -> None:
    """Call it on every rank, after DDP, `fully_shard` and `parallelize_module`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach takes an nn.Module, not {type(model).__name__}")
    if gather not in GATHER_MODES:
        raise ValueError(f"gather must be one of {GATHER_MODES}, not {gather!r}")
    delayed.watch(model).group = as_group(group)
    fsdp.plan_gathers(model, gather == "all")
