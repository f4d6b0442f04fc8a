"""Sorting tokens by expert. No shape depends on the router's choices, so nothing waits for them."""

from functools import cache

import torch
from torch import Tensor

from ottava._ops import ops
from ottava.experts.functional import Groups, on_host

_plan = cache(ops.plan_groups)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def plan(
    recipe: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], training: bool
) -> tuple[bool, int]:
    """Whether these 3-D weights' groups share one launch, and what their sizes are padded to."""
    return (False, 1) if device.type == "meta" else _plan(recipe, device, dtype, *shape, training)


class Routing:
    """A row for each choice of each token, in runs by expert that zeros pad to `alignment`.

    Args:
        choices: [tokens, top_k] indices of experts.
    """

    def __init__(self, choices: Tensor, experts: int, single_launch: bool, alignment: int) -> None:
        ordered, order = choices.flatten().long().sort(stable=True)
        indices = torch.arange(experts, device=choices.device)
        starts = torch.searchsorted(ordered, indices)
        sizes = torch.searchsorted(ordered, indices, right=True) - starts
        self.rows = choices.numel()
        if alignment > 1:
            # The single launch takes no empty sum, so there an idle expert gets zeros too.
            sizes = ((sizes + (alignment - 1)) // alignment).clamp(int(single_launch)) * alignment
            self.rows = (self.rows // alignment + experts) * alignment
        ends = sizes.cumsum(0)
        shifts = (ends - sizes - starts).index_select(0, ordered)  # refuses an unknown expert
        places = torch.arange(choices.numel(), device=choices.device) + shifts
        self._places = torch.empty_like(order).scatter_(0, order, places).view(choices.shape)
        self._ends = ends.masked_fill(indices == experts - 1, self.rows)
        # The single launch leaves rows outside every group unwritten, so the last takes them.
        offsets = self._ends.int() if single_launch else on_host(ends.int())
        self.groups = Groups(offsets, single_launch)

    def experts(self) -> Tensor:
        """The expert of each row."""
        rows = torch.arange(self.rows, device=self._ends.device)
        return torch.searchsorted(self._ends, rows, right=True)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Copies each token into its rows."""
        rows = tokens.new_zeros(self.rows, tokens.shape[1])
        return rows.index_put_((self._places,), tokens.unsqueeze(1))

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Adds each token's rows up, in a fixed order, under its [tokens, top_k] weights."""
        chosen = rows.index_select(0, self._places.flatten())
        chosen = chosen.view(*self._places.shape, rows.shape[1])
        return (chosen * weights.to(rows.dtype).unsqueeze(2)).sum(1)
