"""What an optimizer asks of the other processes that train its model. See ottava.distributed."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ottava.optim.batch import Batch
from ottava.optim.live import StateInfo
from ottava.optim.options import Group


class Ranks(Protocol):
    def place(self, parameter: Tensor, info: StateInfo, held: dict[str, Any]) -> None: ...

    def finish_gradients(self, groups: list[Group]) -> None: ...

    def squared_norm(self, batches: list[Batch], device: torch.device) -> Tensor: ...

    def hold_in_fp16(self, gradient: Tensor) -> None: ...

    def make_portable(self, saved: dict[str, Any], groups: list[Group]) -> None: ...

    def own_parts(self, states: dict[Tensor, Any]) -> dict[Tensor, Any]: ...
