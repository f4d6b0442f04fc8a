"""AdamW's update of one batch: its hyperparameters as the core's operator takes them."""

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.optim import UpdateArguments
from ottava.optim.batch import Batch
from ottava.weights.store import is_captured


def update(batch: Batch, status: Tensor) -> None:
    """Updates a batch. A cached or packed weight takes the call over in weights/stepping.py."""
    group = batch.members.group
    lr, device_lr = group["lr"], None
    if isinstance(lr, Tensor) and not lr.is_cpu:
        device_lr, lr = lr.to(batch.device, torch.float32), 0.0
    numbers = (lr, *group["betas"], group["eps"], group["weight_decay"])
    if is_captured(batch.device):
        if any(isinstance(number, Tensor) for number in numbers):
            raise RuntimeError(
                "a CUDA graph would not see this tensor change: put lr on the GPU, and give "
                "betas, eps and weight_decay as numbers"
            )
        for info in batch.members.infos:
            info.is_captured = True
    arguments = UpdateArguments(
        gradients=batch.gradients,
        scales=batch.scales,
        moments=batch.moments,
        steps=batch.steps,
        offsets=batch.members.offsets,
        status=status.to(batch.device),
        device_lr=device_lr,
        numbers=[float(number) for number in numbers],
        states=group["states"],
        amsgrad=bool(group["amsgrad"]),
        maximize=bool(group["maximize"]),
    )
    # First, so that no exception can leave a changed parameter under its old version.
    torch.autograd.graph.increment_version(batch.parameters)
    ops.adamw_update(batch.parameters, *arguments, batch.masters)
