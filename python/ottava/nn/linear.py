"""The FP8 linear layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ottava import _hooks
from ottava._torch.dtensor import is_dtensor_type
from ottava.nn.checks import require_tensor
from ottava.nn.foreign import is_foreign
from ottava.nn.functional import linear
from ottava.nn.layer import Float8Layer
from ottava.recipe import DEFAULT_RECIPE, Recipe


class Linear(Float8Layer, nn.Linear):
    """An nn.Linear whose three GEMMs take FP8 operands, as `recipe` says."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if is_foreign(weight):
            return F.linear(input, weight, self.bias)
        if is_dtensor_type(type(weight)):
            return _hooks.call("parallel_linear", self, input)  # type: ignore[no-any-return]
        state = None
        if self.scale_state is not None:
            require_tensor(input)  # torch.fx's proxies have every attribute
            state = self.state_on(input.device)
        return linear(input, weight, self.bias, self.running_recipe, state)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
