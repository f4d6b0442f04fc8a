"""What a suite tells the harness."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Job = Callable[[], object]
"""The work that is timed."""

Contender = Callable[[], Job]
"""Imports, allocates or compiles, untimed, and returns the job."""

LAYOUTS = ("transposed", "sliced")


class Unavailable(Exception):
    """Raised by a contender that does not exist for this case; the message says why."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a problem, and how its input lies in memory."""

    sizes: tuple[int, ...]
    layout: str = ""  # One of LAYOUTS, or empty for contiguous.

    def __str__(self) -> str:
        return "x".join(map(str, self.sizes)) + (f":{self.layout}" if self.layout else "")


@dataclass(frozen=True)
class Options:
    """What the user chose."""

    device: torch.device
    dtype: torch.dtype
    recipes: tuple[str, ...]
    quick: bool = False
    profile: bool = False

    @property
    def dtype_name(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[self.dtype]

    def random(self, rows: int, columns: int, layout: str = "") -> Tensor:
        """Return a Gaussian matrix in the chosen dtype, on the chosen device."""
        if layout == "transposed":
            return self.random(columns, rows).t()
        if layout == "sliced":
            return self.random(rows, 2 * columns)[:, :columns]
        return torch.randn(rows, columns, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    """One row of the table.

    The first contender is the one that the others are compared with. Those whose names start with
    "ottava" must run; any other is a peer, whose failure is only reported. The floor is the time
    to copy `bytes_moved` (reads plus writes), plus that of the bare `products`. With `weigh`, each
    contender's peak memory is measured too: that of the tensors which it allocates itself.
    """

    name: str
    contenders: Mapping[str, Contender]
    bytes_moved: int
    products: Contender | None = None
    weigh: bool = False


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for one shape, as a user who wants the most speed would."""
    # A choice of kernel that was timed while the GPU was busy must not outlive its process.
    options: dict[str, Any] = {"autotune_local_cache": False}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
