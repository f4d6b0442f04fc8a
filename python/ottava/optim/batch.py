"""Parameters sorted into the lists that one operator call takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.tensors import unscale_
from ottava.optim.live import StateInfo
from ottava.optim.options import Group


@dataclass(slots=True, eq=False)
class Members:
    """Parameters of one group and device, whose gradients are all scaled or all plain."""

    group: Group
    device: torch.device
    norm_weight: float
    share: int
    scaled: bool
    positions: list[int] = field(default_factory=list)  # among the listed parameters
    infos: list[StateInfo] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    master_count: int = 0  # the parameters that have a master weight come first

    def add(self, position: int, info: StateInfo) -> None:
        place = self.master_count if info.has_master else len(self.positions)
        self.master_count += info.has_master
        self.positions.insert(place, position)
        self.infos.insert(place, info)
        self.offsets.insert(place, info.offset)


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

    def unscale(self, loss_scale: Tensor) -> None:
        """Takes the loss scale out of the gradients, as GradScaler.unscale_ does."""
        inverse = loss_scale.to(self.device, torch.float64).reciprocal().float()
        tensors = self.scales if self.members.scaled else self.gradients
        unscale_(list(tensors), torch.zeros_like(inverse), inverse)
