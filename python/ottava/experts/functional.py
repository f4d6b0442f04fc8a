"""A grouped layer's autograd glue: one operator call forward, and one backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._autograd import is_exporting, needs_autograd
from ottava._meta import register_fake
from ottava._ops import ops
from ottava._shapes import empty_gradient
from ottava.foreign import describe, is_foreign
from ottava.functional import output_dtype, refuse_double_backward
from ottava.layer import Float8Layer
from ottava.recipe import Recipe, resolved_text
from ottava.weights import backward_operand, forward_operand

_forward = ops.grouped_forward.default
_backward = ops.grouped_backward.default


class Groups(NamedTuple):
    """Runs of rows. `offsets` holds their ends, in int32, on the host unless `single_launch`."""

    offsets: Tensor
    single_launch: bool = False


def on_host(offsets: Tensor) -> Tensor:
    """Waits for the device. The meta device has nothing to read."""
    return offsets if offsets.is_meta else offsets.cpu()


class _Call(NamedTuple):
    recipe: str
    transposed: bool
    single_launch: bool
    slot: int  # which of the layer's weights this is, and so which rows of its scale state


def _run(
    input: Tensor, weight: Tensor, offsets: Tensor, state: Tensor | None, call: _Call, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales = forward_operand(weight, call.recipe, call.transposed)
    results: tuple[Tensor, Tensor, Tensor] = _forward(
        input, data, scales, call.transposed, offsets, call.single_launch, state, call.slot,
        call.recipe, weight.shape[2 if call.transposed else 1], output_dtype(input), save,
    )  # fmt: skip
    return results


class _GroupedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        offsets: Tensor,
        state: Tensor | None,
        call: _Call,
        saves_fp8_input: bool,
    ) -> Tensor:
        wants_dx, wants_dw = input.requires_grad, weight.requires_grad
        save_fp8 = wants_dw and saves_fp8_input
        output, saved, amax = _run(input, weight, offsets, state, call, save_fp8)
        kept_input = saved if save_fp8 else input if wants_dw else None
        ctx.save_for_backward(kept_input, weight if wants_dx else None, offsets, amax)
        ctx.state, ctx.call, ctx.in_features = state, call, input.shape[1]
        ctx.dtypes = input.dtype if wants_dx else None, weight.dtype if wants_dw else None
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        input, weight, offsets, amax = ctx.saved_tensors
        call, (dx_dtype, dw_dtype), scales = ctx.call, ctx.dtypes, None
        if weight is not None:
            weight, scales = backward_operand(weight, call.recipe, call.transposed)
        dx, dw = _backward(
            grad_output, input, weight, scales, call.transposed, offsets, call.single_launch, amax,
            ctx.state, call.slot, call.recipe, ctx.in_features, dx_dtype, dw_dtype,
        )  # fmt: skip
        return dx if dx_dtype else None, dw if dw_dtype else None, None, None, None, None


def grouped_linear(layer: Float8Layer, slot: int, input: Tensor, groups: Groups) -> Tensor:
    """Multiplies each group of rows by its matrix in the layer's weight number `slot`."""
    weight = getattr(layer, layer.weight_names[slot])
    if is_foreign(weight):
        raise TypeError(f"{type(layer).__name__} cannot multiply by {describe(weight)}")
    tensors = input, weight, groups.offsets, layer.state_on(input.device)
    how = layer.is_transposed, groups.single_launch, slot
    if is_exporting():
        output: Tensor = ops.grouped_linear(*tensors, layer.running_recipe.text, *how)
        return output
    return _grouped_linear(tensors, layer.running_recipe, how)


def _grouped_linear(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    recipe: Recipe,
    how: tuple[bool, bool, int],
) -> Tensor:
    call = _Call(resolved_text(recipe.text, tensors[0].device), *how)
    if not needs_autograd():
        return _run(*tensors, call, False)[0]
    output: Tensor = _GroupedFunction.apply(*tensors, call, recipe.saves_fp8_input)  # type: ignore[no-untyped-call]
    return output


# As with ottava::linear, an exported program keeps this operator whole, and so its backward pass.
torch.library.define(
    "ottava::grouped_linear",
    "(Tensor input, Tensor weight, Tensor offsets, Tensor? state, str recipe, bool transposed, "
    "bool single_launch, int slot) -> Tensor",
)


@torch.library.impl("ottava::grouped_linear", "CompositeImplicitAutograd")
def _(*arguments: Any) -> Tensor:
    return _grouped_linear(arguments[:4], Recipe.named(arguments[4]), arguments[5:])


@register_fake("ottava::grouped_forward", on_host=["offsets"])
def _(input: Tensor, weight: Tensor, scales: Tensor | None, *arguments: Any) -> Any:
    return ops.linear_forward(input, weight, scales, None, None, *arguments[-4:])  # the same shapes


@register_fake("ottava::grouped_backward", on_host=["offsets"])
def _(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, _, _, transposed, offsets, *_, in_features, input_dtype, weight_dtype = arguments
    tokens, out_features = grad_output.shape
    sides = (in_features, out_features) if transposed else (out_features, in_features)
    return (
        empty_gradient(grad_output, input_dtype, tokens, in_features),
        empty_gradient(grad_output, weight_dtype, len(offsets), *sides),
    )
