"""Fused blocks as modules, for models that you write yourself."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava.fused import registry
from ottava.fused.conditions import activation_of, are_local, is_local, layers_obstacle, norm_of
from ottava.fused.functional import Normalized, normalize, run_layers
from ottava.nn.linear import Linear
from ottava.recipe import DEFAULT_RECIPE, Recipe


class RMSNorm(nn.RMSNorm):
    """An nn.RMSNorm that saves only its input, and returns its input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        local = is_local(x) and (weight is None or is_local(weight))
        if not local or self.normalized_shape != x.shape[-1:]:
            return super().forward(x)
        return normalize(x, registry.torch_norm(self, x)).output


registry.register(f"{__name__}.RMSNorm", registry.RMSNorm(registry.torch_norm))


def shared_input(input: Tensor, norm: nn.Module | None, layer: Linear) -> Tensor | Normalized:
    """The input of fused layers, of which `layer` is one, after their norm."""
    if norm is None:
        return input
    known = norm_of(norm, input, for_layers=True)
    return norm(input) if known is None else normalize(input, known, layer)


class Projections(nn.Module):
    """FP8 layers that share an input, such as q, k and v. Returns a tuple of their outputs.

    Args:
        in_features: the size of the input.
        out_features: the size of each output.
        norm: applied to the input first. An RMSNorm is recomputed in backward instead of saved.
    """

    def __init__(
        self,
        in_features: int,
        out_features: Iterable[int],
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm: nn.Module | None = None,
        recipe: str | Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__()
        self.norm = norm
        self.layers = nn.ModuleList(
            Linear(in_features, size, bias, device, dtype, recipe=recipe) for size in out_features
        )
        if not self.layers:
            raise ValueError("out_features must hold the size of at least one output")

    def group(self) -> tuple[Sequence[Any], str | None]:
        """The layers, and why they now run one by one, if they do."""
        layers = list(self.layers)
        return layers, layers_obstacle(layers)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        layers, obstacle = self.group()
        if obstacle is None and are_local(input, layers):
            return run_layers(shared_input(input, self.norm, layers[0]), layers)
        x = input if self.norm is None else self.norm(input)
        return tuple(layer(x) for layer in layers)


def mlp_group(mlp: Any) -> tuple[Sequence[Any], str | None]:
    """The layers of an MLP laid out as GatedMLP is, and why they now run one by one, if they do."""
    layers = (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    if activation_of(mlp.act_fn) is None:
        return layers, "its activation is hooked, or neither SiLU nor tanh GELU"
    return layers, layers_obstacle(layers)


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)) in FP8: SwiGLU or GeGLU.

    Args:
        features: the size of the input and the output.
        hidden_features: the size between the layers.
        activation: "silu" or "gelu_tanh".
        norm: applied to the input first. An RMSNorm is recomputed in backward instead of saved.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        norm: nn.Module | None = None,
        recipe: str | Recipe = DEFAULT_RECIPE,
    ) -> None:
        if activation not in ("silu", "gelu_tanh"):
            raise ValueError(f"activation must be 'silu' or 'gelu_tanh', not {activation!r}")
        super().__init__()
        self.norm = norm
        self.gate_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.up_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.down_proj = Linear(hidden_features, features, bias, device, dtype, recipe=recipe)
        self.act_fn = nn.SiLU() if activation == "silu" else nn.GELU("tanh")

    def group(self) -> tuple[Sequence[Any], str | None]:
        """The layers, and why they now run one by one, if they do."""
        return mlp_group(self)

    def forward(self, input: Tensor) -> Tensor:
        layers, obstacle = self.group()
        if obstacle is None and are_local(input, layers):
            x = shared_input(input, self.norm, layers[0])
            return run_layers(x, layers, activation_of(self.act_fn))[0]
        y = input if self.norm is None else self.norm(input)
        output: Tensor = self.down_proj(self.act_fn(self.gate_proj(y)) * self.up_proj(y))
        return output
