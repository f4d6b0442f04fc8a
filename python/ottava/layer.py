"""What every FP8 layer holds: a recipe and, under delayed scaling, its histories."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from ottava import delayed
from ottava.recipe import Recipe, as_recipe
from ottava.weights.modes import refit
from ottava.weights.owners import moving_weights

# Rows, for each weight: input, weight, output gradient. Columns: see include/ottava/history.h.
STATE_KEY = "fp8_scales_v1"
_ROWS, _COLUMNS_BEFORE_HISTORY = 3, 2


class Float8Layer(nn.Module):
    """The base of FP8 layers.

    The scale state is no buffer: DDP would overwrite it with rank 0's, and `.to(dtype)` round it.
    """

    weight_names: tuple[str, ...] = ("weight",)
    is_transposed = False  # whether the weights' last axes are [in, out]
    scale_state: Tensor | None = None
    _recipe: Recipe

    def weights(self) -> list[Tensor]:
        """The tensors that this layer multiplies in FP8."""
        return [getattr(self, name) for name in self.weight_names]

    @property
    def fp8_scales_v1(self) -> Tensor | None:
        """Distributed checkpoints look each state-dict key up as an attribute."""
        return self.scale_state

    @property
    def recipe(self) -> Recipe:
        """Assigning another recipe, or its name, starts the scale history afresh."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Recipe) -> None:
        recipe = as_recipe(recipe)
        for name in self.weight_names:
            if (weight := self._parameters.get(name)) is not None:
                refit(weight, recipe, self.is_transposed)
        self._take_recipe(recipe)

    def _take_recipe(self, recipe: Recipe) -> None:
        """Leaves the weights as they are held, for convert to change them once."""
        if vars(self).get("_recipe") == recipe:
            return
        self._recipe = recipe
        self.scale_state = None
        if recipe.is_delayed:
            shape = (_ROWS * len(self.weight_names), _COLUMNS_BEFORE_HISTORY + recipe.history)
            with torch.inference_mode(False):
                self.scale_state = torch.zeros(shape, dtype=torch.float32, device="cpu")
            self._follow_parameters()
            delayed.watch(self)

    def state_on(self, device: torch.device) -> Tensor | None:
        """The scale state, moved to where the layer computes."""
        state = self.scale_state
        if state is None or state.device == device:
            return state
        if device.type == "meta":
            return state.to(device)
        with torch.inference_mode(False):
            self.scale_state = state.to(device)
        return self.scale_state

    def _follow_parameters(self) -> None:
        parameter = next(self.parameters(), None)
        if parameter is not None:
            self.state_on(parameter.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with moving_weights(self, fn):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._follow_parameters()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.scale_state is not None:
            destination[prefix + STATE_KEY] = self.scale_state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        *_, errors = arguments
        saved = state_dict.pop(prefix + STATE_KEY, None)
        loads_weights = any(prefix + name in state_dict for name, _ in self.named_parameters())
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._follow_parameters()
        state = self.scale_state
        if state is None:
            return
        if saved is None:
            if loads_weights:  # the old history describes other weights
                state.zero_()
        elif isinstance(saved, Tensor) and saved.shape == state.shape:
            state.copy_(saved.detach())
        else:
            errors.append(
                f"{prefix}{STATE_KEY} does not hold a history of {self.recipe.history} steps: "
                "convert with the recipe that saved it, or drop the key"
            )
