"""A grouped layer's passes: one operator call forward, and one backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.autograd import apply, needs_autograd
from ottava._torch.compiler import is_exporting
from ottava.nn.autograd import dtype_if_trained, output_dtype, restore, save
from ottava.nn.foreign import describe, is_foreign
from ottava.nn.layer import Float8Layer
from ottava.recipe import Recipe, resolved_text
from ottava.weights import forward_operand


class Groups(NamedTuple):
    """Runs of rows. `offsets` holds their ends, in int32, on the host unless `single_launch`."""

    offsets: Tensor
    single_launch: bool = False


def on_host(offsets: Tensor) -> Tensor:
    """Copies offsets to the host, which waits for the device. Meta ones have no values."""
    return offsets if offsets.is_meta else offsets.cpu()


def grouped_linear(layer: Float8Layer, index: int, input: Tensor, groups: Groups) -> Tensor:
    """Multiplies each group of rows by its matrix in the layer's weight number `index`."""
    weight = getattr(layer, layer.weight_names[index])
    if is_foreign(weight):
        raise TypeError(f"{type(layer).__name__} cannot multiply by {describe(weight)}")
    tensors = input, weight, groups.offsets, layer.state_on(input.device)
    how = layer.is_transposed, groups.single_launch, index
    if is_exporting():
        return ops.grouped_linear(*tensors, layer.running_recipe.text, *how)
    return _grouped_linear(tensors, layer.running_recipe, how)


def grouped_linear_operator(
    input: Tensor, weight: Tensor, offsets: Tensor, state: Tensor | None, recipe: str, *how: Any
) -> Tensor:
    """What ottava::grouped_linear runs."""
    return _grouped_linear((input, weight, offsets, state), Recipe.named(recipe), how)


class _Call(NamedTuple):
    recipe: str
    saves_fp8_input: bool
    transposed: bool
    single_launch: bool
    weight_index: int  # which of the layer's weights this is, and so which rows of its scale state


def _grouped_linear(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    recipe: Recipe,
    how: tuple[bool, bool, int],
) -> Tensor:
    input, weight, *_ = tensors
    text = resolved_text(recipe.text, input.device)
    if not needs_autograd():
        return _forward(*tensors, _Call(text, False, *how))[0]
    call = _Call(text, recipe.saves_fp8_input and weight.requires_grad, *how)
    output: Tensor = apply(_GroupedFunction, *tensors, call)
    return output


def _forward(
    input: Tensor, weight: Tensor, offsets: Tensor, state: Tensor | None, call: _Call
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales = forward_operand(weight, call.recipe, call.transposed)
    features = weight.shape[2 if call.transposed else 1]
    return ops.grouped_forward(
        input, data, scales, call.transposed, offsets, call.single_launch, state, call.weight_index,
        call.recipe, features, output_dtype(input), call.saves_fp8_input,
    )  # fmt: skip


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, offsets: Tensor, state: Tensor | None, call: _Call
    ) -> Tensor:
        output, input_t, amax = _forward(input, weight, offsets, state, call)
        save(ctx, input, input_t if call.saves_fp8_input else input, (weight,), offsets, amax)
        ctx.state, ctx.call, ctx.in_features = state, call, input.shape[1]
        ctx.dtypes = dtype_if_trained(input), dtype_if_trained(weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, (of_input, of_weight) = ctx.call, ctx.dtypes
        input, (weight, scales), offsets, amax = restore(ctx, call.recipe, call.transposed)
        dx, dw = ops.grouped_backward(
            grad_output, input, weight, scales, call.transposed, offsets, call.single_launch, amax,
            ctx.state, call.weight_index, call.recipe, ctx.in_features, of_input, of_weight,
        )  # fmt: skip
        return dx if of_input else None, dw if of_weight else None, None, None, None
