"""The shapes of the layer's and the tensor's operators, for torch.compile and the meta device."""

import torch
from torch import Tensor

from ottava._meta import register_fake, register_without_result
from ottava._shapes import empty_gradient, empty_quantized, matrix_shape, operand_bytes
from ottava.recipe import Cast, Recipe


@register_fake("ottava::quantize")
def _(
    input: Tensor,
    cast: str,
    gradient: bool,
    direct: bool,
    transposed: bool,
    basis: Tensor | None,
    basis_t: Tensor | None,
) -> tuple[Tensor, ...]:
    def layout(wanted: bool, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        if wanted:
            return empty_quantized(input, rows, cols, Cast.parse(cast))
        return input.new_empty(0, dtype=torch.uint8), input.new_empty(0, dtype=torch.float32)

    rows, cols = matrix_shape(input.shape)
    return *layout(direct, rows, cols), *layout(transposed, cols, rows)


@register_fake("ottava::dequantize")
def _(codes: Tensor, scales: Tensor, cast: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(matrix_shape(codes.shape), dtype=dtype)


@register_fake("ottava::matmul")
def _(
    a: Tensor,
    a_scales: Tensor | None,
    a_cast: str,
    b_t: Tensor,
    b_scales: Tensor | None,
    b_cast: str,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return a.new_empty((matrix_shape(a.shape)[0], matrix_shape(b_t.shape)[0]), dtype=dtype)


@register_fake("ottava::to_operand_layout")
def _(codes: Tensor, scales: Tensor, cast: str) -> Tensor:
    return codes.new_empty(operand_bytes(*matrix_shape(codes.shape), Cast.parse(cast)))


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
    x, w = Recipe.named(recipe).input, Recipe.named(recipe).weight
    tokens, features = matrix_shape(input.shape)
    measures_weight = w is not None and w.block is None and isinstance(w.scale, str)
    amax_count = int(x is not None and x.scale == "delayed")
    amax_count += measures_weight and weight.is_floating_point()
    saved_bytes = operand_bytes(features, tokens, x) if save_input and x else 0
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
