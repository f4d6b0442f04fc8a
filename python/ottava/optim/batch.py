"""Parameters sorted into the lists that one operator call takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ottava._ops import ops
from ottava.optim.options import Group
from ottava.optim.state import State


@dataclass(slots=True)
class Slot:
    """What the optimizer keeps for a parameter beside its state. None of it is saved."""

    # Stochastic rounding draws on the step and on these. Replicas must agree on both.
    identity: int
    offset: int = 0  # of this shard's first element in the whole parameter
    # 1/n for a parameter that n of the ranks that sum their norms hold.
    norm_weight: float = 1.0
    share: int = 0  # which ranks sum its squares; see ottava.distributed.optimizer
    # The state as it was last checked, and the options and device that it was checked for.
    state: State = field(default_factory=dict)
    checked_for: tuple[Any, ...] = ()


@dataclass(slots=True, eq=False)
class Batch:
    """Parameters of one group and device, whose gradients are all scaled or all plain."""

    group: Group
    device: torch.device
    norm_weight: float
    share: int
    scaled: bool
    is_settled: bool = True  # whether no slot has to be checked again in the next step
    positions: list[int] = field(default_factory=list)  # among the surveyed parameters
    moments: list[Tensor] = field(default_factory=list)
    steps: list[Tensor] = field(default_factory=list)
    noise: list[int] = field(default_factory=list)
    # Each step fills these in anew.
    parameters: Sequence[Tensor] = ()
    gradients: Sequence[Tensor] = ()
    scales: Sequence[Tensor] = ()

    def add(self, position: int, slot: Slot) -> None:
        self.is_settled &= bool(slot.checked_for)
        self.positions.append(position)
        self.moments.append(slot.state["moments"])
        self.steps.append(slot.state["step"])
        self.noise += (slot.identity, slot.offset)

    def add_squared_norm(self, total: Tensor) -> None:
        part = total if total.device == self.device else total.new_zeros((), device=self.device)
        ops.add_squared_norm(part, self.gradients, self.scales, self.norm_weight)
        if part is not total:
            total += part.to(total.device)

    def arguments(self, verdict: Tensor) -> tuple[Any, ...]:
        """Those of an update operator, after the parameters."""
        group = self.group
        lr, device_lr = group["lr"], None
        if isinstance(lr, Tensor) and not lr.is_cpu:
            device_lr, lr = lr.to(self.device, torch.float32), 0.0
        numbers = (lr, *group["betas"], group["eps"], group["weight_decay"])
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if capturing and any(isinstance(number, Tensor) for number in numbers):
            raise RuntimeError(
                "a CUDA graph would not see this tensor change: put lr on the GPU, and give "
                "betas, eps and weight_decay as numbers"
            )
        return (
            self.gradients,
            self.scales,
            self.moments,
            self.steps,
            self.noise,
            verdict.to(self.device),
            device_lr,
            [float(number) for number in numbers],
            group["states"],
            bool(group["amsgrad"]),
            bool(group["maximize"]),
        )

    def update(self, verdict: Tensor) -> None:
        ops.adamw_update(self.parameters, *self.arguments(verdict))
        torch.autograd.graph.increment_version(self.parameters)
