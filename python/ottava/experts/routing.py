"""Sorting tokens by expert. No shape depends on the router's choices, so nothing waits for them."""

from functools import cache

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.compiler import constant_when_compiled
from ottava.experts.functional import Groups, on_host

_plan = cache(ops.plan_groups)


@constant_when_compiled
def plan(
    recipe: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], training: bool
) -> tuple[bool, int]:
    """Whether these 3-D weights' groups share one launch, and what their sizes are padded to."""
    return (False, 1) if device.type == "meta" else _plan(recipe, device, dtype, *shape, training)


class Routing:
    """A row for each choice of each token, in runs by expert that zeros pad to `alignment`.

    `choices` holds [tokens, top_k] indices of experts. `groups` has the runs, and `row_experts` the
    expert of each row.
    """

    def __init__(self, choices: Tensor, experts: int, single_launch: bool, alignment: int) -> None:
        self._places, ends, self.row_experts = ops.route_choices(
            choices.long(), experts, alignment, single_launch
        )
        self.groups = Groups(ends if single_launch else on_host(ends), single_launch)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Copies each token into its rows."""
        rows = tokens.new_zeros(self.row_experts.shape[0], tokens.shape[1])
        return rows.index_put_((self._places,), tokens.unsqueeze(1))

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Adds each token's rows up, in a fixed order, under its [tokens, top_k] weights."""
        chosen = rows.index_select(0, self._places.flatten())
        chosen = chosen.view(*self._places.shape, rows.shape[1])
        return (chosen * weights.to(rows.dtype).unsqueeze(2)).sum(1)
