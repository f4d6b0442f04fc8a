"""The grouped linear layer, and the feed-forward experts that are made of two."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ottava._torch.modules import has_global_hooks
from ottava.experts.functional import Groups, grouped_linear, on_host
from ottava.experts.routing import Routing, plan
from ottava.fused.conditions import activation_of, is_local
from ottava.fused.functional import gate
from ottava.nn.autograd import output_dtype
from ottava.nn.classes import original_class
from ottava.nn.foreign import is_foreign
from ottava.nn.layer import Float8Layer
from ottava.recipe import DEFAULT_RECIPE, Recipe, resolved_text


def _stacked_weight(groups: int, in_features: int, out_features: int, **how: Any) -> nn.Parameter:
    if min(groups, in_features, out_features) < 1:
        raise ValueError(f"sizes must be positive, not {groups}, {in_features} and {out_features}")
    return nn.Parameter(torch.empty(groups, out_features, in_features, **how))


def _initialise(weight: Tensor) -> None:
    bound = 1 / math.sqrt(weight.shape[2])
    nn.init.uniform_(weight, -bound, bound)


class GroupedLinear(Float8Layer):
    """Linear layers without biases, one for each run of rows; `weight` is [groups, out, in]."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__()
        self.weight = _stacked_weight(groups, in_features, out_features, device=device, dtype=dtype)
        self.recipe = recipe
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each matrix as nn.Linear does."""
        _initialise(self.weight)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Multiplies [rows, in] by groups. Rows after the last group give zeros.

        Args:
            input: the rows, sorted by group.
            offsets: the row before which each group ends. They are read on the host.
        """
        groups = len(self.weight)
        if offsets.shape != (groups,) or offsets.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"offsets must be {groups} integers, the end of each group, "
                f"not {offsets.dtype} of shape {tuple(offsets.shape)}"
            )
        ends = on_host(offsets).clamp(-1, torch.iinfo(torch.int32).max).int()
        return grouped_linear(self, 0, input, Groups(ends))

    def extra_repr(self) -> str:
        groups, out_features, in_features = self.weight.shape
        return f"{groups=}, {in_features=}, {out_features=}, recipe={self.recipe}"


class RoutedExperts(Float8Layer):
    """Experts with 3-D weights. The attributes describe their variants, and subclasses set them."""

    has_gate = True
    has_bias = False
    has_post_expert_norm = False
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]

    @property
    def weight_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its experts' outputs.

        Args:
            hidden_states: [tokens, hidden].
            top_k_index: [tokens, top_k], the experts of each token.
            top_k_weights: [tokens, top_k], their weights.
        """
        if any(map(is_foreign, self.weights())) and original_class(self, inherited=True):
            return super().forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        _check_routing(hidden_states, top_k_index, top_k_weights)
        routing = self._route(hidden_states, top_k_index)
        rows = self._project(0, routing.dispatch(hidden_states), routing)
        rows = self._gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self._project(1, rows, routing)
        if self.has_post_expert_norm:
            rows = self._apply_post_expert_norm(rows, routing.row_experts)
        return routing.combine(rows, top_k_weights).to(hidden_states.dtype)

    def _gate(self, rows: Tensor) -> Tensor:
        activation = self._known_activation()
        if activation is None or not is_local(rows):
            return self._apply_gate(rows)
        return gate(rows, activation)

    def _known_activation(self) -> str | None:
        """The activation's name for the gate kernel, if that computes what `_apply_gate` would."""
        if not self._has_usual_gate() or "_apply_gate" in self.__dict__ or has_global_hooks():
            return None
        return "silu" if self.act_fn is F.silu else activation_of(self.act_fn)

    def _has_usual_gate(self) -> bool:
        """Whether the class's `_apply_gate` is act_fn(first half) * second half."""
        cls: Any = type(self)
        return cls._apply_gate is _usual_gate

    def _route(self, tokens: Tensor, choices: Tensor) -> Routing:
        experts, rows, cols = map(int, self.down_proj.shape)
        recipe = resolved_text(self.recipe.text, tokens.device)
        # A checkpoint's first pass has no gradients, yet must equal its recomputation.
        training = self.training or torch.is_grad_enabled()
        how = plan(recipe, tokens.device, output_dtype(tokens), (experts, rows, cols), training)
        return Routing(choices, experts, *(how if choices.numel() else (False, 1)))

    def _project(self, index: int, rows: Tensor, routing: Routing) -> Tensor:
        rows = grouped_linear(self, index, rows, routing.groups)
        if not self.has_bias:
            return rows
        # In fp32, so that its gradient is summed in fp32.
        bias = getattr(self, f"{self.weight_names[index]}_bias").float()
        return (rows + F.embedding(routing.row_experts, bias)).to(rows.dtype)

    def extra_repr(self) -> str:
        return f"experts={len(self.down_proj)}, recipe={self.recipe}"


def _usual_gate(experts: RoutedExperts, rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, dim=-1)
    return experts.act_fn(first) * second


def _check_routing(tokens: Tensor, choices: Tensor, weights: Tensor) -> None:
    is_matrix = tokens.ndim == choices.ndim == 2
    if not is_matrix or choices.shape != weights.shape or choices.shape[0] != tokens.shape[0]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (tokens, choices, weights))
        raise ValueError(
            f"experts take [tokens, hidden], [tokens, top_k] and [tokens, top_k], not {shapes}"
        )
    if choices.is_floating_point():
        raise TypeError(f"top_k_index must hold integers, not {choices.dtype}")


class Experts(RoutedExperts):
    """Gated feed-forward networks, `down(activation(gate(x)) * up(x))`, one for each expert.

    The parameters are Mixtral's: `gate_up_proj` is [experts, 2 * intermediate, hidden], and
    `down_proj` is [experts, hidden, intermediate].
    """

    _apply_gate = _usual_gate

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        activation: Callable[[Tensor], Tensor] = F.silu,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__()
        how = {"device": device, "dtype": dtype}
        self.gate_up_proj = _stacked_weight(experts, hidden, 2 * intermediate, **how)
        self.down_proj = _stacked_weight(experts, intermediate, hidden, **how)
        self.act_fn = activation
        self.recipe = recipe
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each matrix as nn.Linear does."""
        _initialise(self.gate_up_proj)
        _initialise(self.down_proj)
