"""The shapes of the operators for a norm, a gate, and layers that run together."""

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.fake import register_fake
from ottava._ops.layout import INPUT, block_grid, cast_of, matrix_shape, rules_of


@register_fake("ottava::rms_norm_forward")
def _(
    input: Tensor,
    weight: Tensor | None,
    epsilon: float,
    offset: float,
    dtype: torch.dtype,
    recipe: str | None,
) -> tuple[Tensor, Tensor]:
    cast, count = recipe and cast_of(recipe, INPUT), 0
    if cast and rules_of(cast).is_measured_by_producer:
        count = block_grid(rules_of(cast).block, *matrix_shape(input.shape))[0]
    return input.new_empty(input.shape, dtype=dtype), input.new_empty(count, 1, dtype=torch.float32)


@register_fake("ottava::rms_norm_backward")
def _(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    epsilon: float,
    offset: float,
    of_input: bool,
    of_weight: bool,
) -> tuple[Tensor, Tensor]:
    *leading, features = input.shape
    dtype = torch.float32 if weight is None else weight.dtype
    return (
        input.new_empty(*leading, features if of_input else 0),
        input.new_empty(features if of_weight else 0, dtype=dtype),
    )


@register_fake("ottava::gate_forward")
def _(projected: Tensor, activation: str) -> Tensor:
    return projected.new_empty(*projected.shape[:-1], projected.shape[-1] // 2)


@register_fake("ottava::gate_backward")
def _(grad_output: Tensor, projected: Tensor, activation: str) -> Tensor:
    return projected.new_empty(projected.shape)


@register_fake("ottava::fused_forward")
def _(
    input: Tensor,
    input_amax: Tensor | None,
    weights: list[Tensor],
    weight_scales: list[Tensor | None],
    biases: list[Tensor | None],
    states: list[Tensor],
    recipe: str,
    out_features: list[int],
    activation: str | None,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    outputs, saved, amaxes = zip(
        *(
            ops.linear_forward(input, weight, None, None, None, recipe, size, dtype, save_input)
            for weight, size in zip(weights, out_features, strict=True)
        ),
        strict=True,
    )
    return list(outputs), saved[0], list(amaxes)


@register_fake("ottava::fused_backward")
def _(
    signals: list[Tensor],
    input: Tensor | None,
    norm_weight: Tensor | None,
    epsilon: float | None,
    offset: float,
    weights: list[Tensor | None],
    weight_scales: list[Tensor | None],
    amaxes: list[Tensor],
    states: list[Tensor],
    recipe: str,
    activation: str | None,
    in_features: int,
    input_dtype: torch.dtype,
    of_input: bool,
    grad_weights: list[Tensor],
    grad_biases: list[Tensor],
) -> Tensor:
    leading = signals[0].shape[:-1]
    return signals[0].new_empty(*leading, in_features if of_input else 0, dtype=input_dtype)
