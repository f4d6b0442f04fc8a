"""What every FP8 layer holds: a recipe and, under delayed scaling, its histories."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from ottava import _hooks
from ottava._interrupts import Uninterrupted
from ottava._ops.layout import history_layout
from ottava._torch.compiler import setup_code
from ottava._torch.dtensor import local_part
from ottava._torch.modules import own_parameters, saved_metadata
from ottava.nn import delayed
from ottava.recipe import Recipe, as_recipe
from ottava.weights import Float8Weight, chain
from ottava.weights.dither import Dither, is_coarse
from ottava.weights.modes import refit
from ottava.weights.owners import moving_weights
from ottava.weights.store import runs_once

STATE_KEY = "fp8_scales_v1"  # the scale state: for each weight, the rows of its HistoryLayout
# In a state dict's metadata, which adds no key: for each weight, whether its dither is wide.
_WIDTHS_KEY = "fp8_wide_dither_v1"


class Float8Layer(nn.Module):
    """The base of FP8 layers.

    The scale state is no buffer: DDP would overwrite it with rank 0's, and `.to(dtype)` round it.
    """

    weight_names: tuple[str, ...] = ("weight",)
    is_transposed = False  # whether the weights' last axes are [in, out]
    scale_state: Tensor | None = None
    _recipe: Recipe
    _dither = Dither()  # of plain weights; a cached or packed one has its own
    _dithered_recipe: Recipe | None = None  # None while the dither is the default
    _is_reviewed = False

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
            if (weight := own_parameters(self).get(name)) is not None:
                refit(weight, recipe, self.is_transposed)
        self.take_recipe(recipe)

    @property
    def running_recipe(self) -> Recipe:
        """The recipe with its dither, for a forward pass.

        The first pass looks at the weights again, since a write to a plain one goes unseen.
        """
        if not torch.compiler.is_compiling() and not self._is_reviewed:
            self._is_reviewed = self.review_dither()
        return self._dithered_recipe or self._recipe

    def review_dither(self) -> bool:
        """Widens the dither of weights that need it. False if their values cannot be read now.

        It never narrows, so that training never rounds a whole weight afresh.
        """
        for weight in self._local_weights():
            if not runs_once(weight.device):
                return False
            if isinstance(weight, Float8Weight):
                weight.review_dither()
            elif type(weight) in (Tensor, nn.Parameter) and is_coarse(weight):
                self.change_dither(wide=True)
        return True

    def review_again(self) -> None:
        """Has the next forward pass look at the weights, as the first one does."""
        self._is_reviewed = False

    @setup_code
    def change_dither(self, **changes: Any) -> None:
        """Replaces fields of the plain weights' Dither."""
        dither = self._dither._replace(**changes)
        x, w, rest = self._recipe.text.split(" ", 2)
        recipe = None
        if self._recipe.weight and dither != Dither():
            recipe = Recipe.named(f"{x} {dither.added_to(w)} {rest}")
        vars(self).update(_dither=dither, _dithered_recipe=recipe)

    def _local_weights(self) -> list[Tensor]:
        weights = (own_parameters(self).get(name) for name in self.weight_names)
        return [local_part(weight) for weight in weights if weight is not None]

    def _is_wide(self, weight: Tensor) -> bool:
        held = isinstance(weight, Float8Weight)
        return (weight.store.spec.dither if held else self._dither).wide  # type: ignore[attr-defined]

    def take_recipe(self, recipe: Recipe) -> None:
        """Sets the recipe without refitting the weights, so that convert changes them only once."""
        if vars(self).get("_recipe") != recipe:
            with Uninterrupted():
                self._start_recipe(recipe)

    def _start_recipe(self, recipe: Recipe) -> None:
        _hooks.start_adapters()
        self._recipe = recipe
        self.change_dither()
        self.scale_state = None
        if recipe.is_delayed:
            layout = history_layout(recipe.text)
            shape = layout.rows * len(self.weight_names), layout.cols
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        _hooks.start_adapters()
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with moving_weights(self, fn):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._follow_parameters()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = saved_metadata(destination, prefix)
        metadata[_WIDTHS_KEY] = list(map(self._is_wide, self._local_weights()))
        if self.scale_state is not None:
            destination[prefix + STATE_KEY] = self.scale_state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        metadata, *_, errors = arguments
        saved = state_dict.pop(prefix + STATE_KEY, None)
        loads_weights = any(prefix + name in state_dict for name, _ in self.named_parameters())
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._follow_parameters()
        if loads_weights:
            self._resume_dither(metadata.get(_WIDTHS_KEY, []))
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

    def _resume_dither(self, widths: list[bool]) -> None:
        chain.end()
        for weight, wide in zip(self._local_weights(), widths, strict=False):
            if isinstance(weight, Float8Weight):
                weight.store.set_width(wide)
            else:
                self.change_dither(wide=wide)
        self.review_dither()
