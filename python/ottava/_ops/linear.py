"""The shapes of a layer's operators."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake, register_without_result
from ottava._ops.layout import (
    INPUT,
    cast_of,
    empty_gradient,
    matrix_shape,
    operand_bytes,
    saved_amax_count,
)


@register_fake("ottava::linear_forward")
def _(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    out_features: int,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    cast, (tokens, features) = cast_of(recipe, INPUT), matrix_shape(input.shape)
    amax_count = saved_amax_count(recipe, not weight.is_floating_point())
    saved_bytes = operand_bytes(features, tokens, cast) if save_input and cast else 0
    return (
        input.new_empty((*input.shape[:-1], out_features), dtype=dtype),
        input.new_empty(saved_bytes, dtype=torch.uint8),
        input.new_empty(amax_count, dtype=torch.float32),
    )


@register_fake("ottava::linear_backward")
def _(
    grad_output: Tensor,
    input: Tensor | None,
    input_scales: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    amax: Tensor | None,
    state: Tensor | None,
    recipe: str,
    in_features: int,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    *leading, out_features = grad_output.shape
    return (
        empty_gradient(grad_output, input_dtype, *leading, in_features),
        empty_gradient(grad_output, weight_dtype, out_features, in_features),
        empty_gradient(grad_output, bias_dtype, out_features),
    )


register_without_result("ottava::advance_histories")
