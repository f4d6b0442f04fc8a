"""Parameters sorted into the lists that one operator call takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ottava._ops import ops
from ottava.optim.live import Slot
from ottava.optim.options import Group


@dataclass(slots=True, eq=False)
class Members:
    """Parameters of one group and device, whose gradients are all scaled or all plain."""

    group: Group
    device: torch.device
    norm_weight: float
    share: int
    scaled: bool
    positions: list[int] = field(default_factory=list)  # among the surveyed parameters
    slots: list[Slot] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    master_count: int = 0  # the parameters that have a master weight come first

    def add(self, position: int, slot: Slot) -> None:
        place = self.master_count if slot.has_master else len(self.positions)
        self.master_count += slot.has_master
        self.positions.insert(place, position)
        self.slots.insert(place, slot)
        self.offsets.insert(place, slot.offset)


@dataclass(slots=True, eq=False)
class Batch:
    """The tensors of some members, for one step."""

    members: Members
    parameters: Sequence[Tensor]
    gradients: Sequence[Tensor]
    scales: Sequence[Tensor]
    moments: Sequence[Tensor]
    steps: Sequence[Tensor]
    masters: Sequence[Tensor]

    @property
    def device(self) -> torch.device:
        return self.members.device

    def add_squared_norm(self, total: Tensor) -> None:
        part = total if total.device == self.device else total.new_zeros((), device=self.device)
        ops.add_squared_norm(part, self.gradients, self.scales, self.members.norm_weight)
        if part is not total:
            total += part.to(total.device)

    def arguments(self, verdict: Tensor) -> tuple[Any, ...]:
        """Those of an update operator, after the parameters."""
        group = self.members.group
        lr, device_lr = group["lr"], None
        if isinstance(lr, Tensor) and not lr.is_cpu:
            device_lr, lr = lr.to(self.device, torch.float32), 0.0
        numbers = (lr, *group["betas"], group["eps"], group["weight_decay"])
        if is_capturing(self.device):
            if any(isinstance(number, Tensor) for number in numbers):
                raise RuntimeError(
                    "a CUDA graph would not see this tensor change: put lr on the GPU, and give "
                    "betas, eps and weight_decay as numbers"
                )
            for slot in self.members.slots:
                slot.is_captured = True
        return (
            self.gradients,
            self.scales,
            self.moments,
            self.steps,
            self.members.offsets,
            verdict.to(self.device),
            device_lr,
            [float(number) for number in numbers],
            group["states"],
            bool(group["amsgrad"]),
            bool(group["maximize"]),
            self.masters,
        )

    def update(self, verdict: Tensor) -> None:
        arguments = self.arguments(verdict)
        # First, so that no exception can leave a changed parameter under its old version.
        torch.autograd.graph.increment_version(self.parameters)
        ops.adamw_update(self.parameters, *arguments)

    def unscale(self, loss_scale: Tensor) -> None:
        """Takes the loss scale out of the gradients, as GradScaler.unscale_ does."""
        inverse = loss_scale.to(self.device, torch.float64).reciprocal().float()
        tensors = self.scales if self.members.scaled else self.gradients
        torch._amp_foreach_non_finite_check_and_unscale_(
            list(tensors), torch.zeros_like(inverse), inverse
        )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
