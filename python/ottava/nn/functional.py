"""A plain layer's passes: one operator call forward, and one backward."""

from typing import Any

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.fake import require_tensors
from ottava._torch.autograd import apply, needs_autograd
from ottava._torch.compiler import is_exporting
from ottava.nn.autograd import dtype_if_trained, output_dtype, restore, save
from ottava.nn.checks import require_tensor
from ottava.nn.nested import map_rows
from ottava.recipe import Recipe, resolved_text
from ottava.weights import forward_operand


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    state: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """torch.nn.functional.linear in FP8.

    A delayed recipe needs its layer's `state`. A `transposed` weight is [in, out].
    """
    require_tensor(input)
    if input.is_nested:
        return map_rows(lambda rows: linear(rows, weight, bias, recipe, state, transposed), input)
    if is_exporting():
        return ops.linear(input, weight, bias, state, recipe.text, transposed)
    return _linear(input, weight, bias, state, recipe, transposed)


@torch.library.impl("ottava::linear", "CompositeImplicitAutograd")
def _(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    transposed: bool,
) -> Tensor:
    require_tensors(input=input, weight=weight)
    return _linear(input, weight, bias, state, Recipe.named(recipe), transposed)


def _linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: Recipe,
    transposed: bool,
) -> Tensor:
    text = resolved_text(recipe.text, input.device)
    if not needs_autograd():
        return _forward(input, weight, bias, state, text, transposed, False)[0]
    in_fp8 = recipe.saves_fp8_input and weight.requires_grad
    output: Tensor = apply(_LinearFunction, input, weight, bias, state, text, transposed, in_fp8)
    return output


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    transposed: bool,
    saves_fp8_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales = forward_operand(weight, recipe, transposed)
    features, dtype = weight.shape[1 if transposed else 0], output_dtype(input)
    return ops.linear_forward(
        input, data, scales, bias, state, recipe, features, dtype, saves_fp8_input
    )


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        recipe: str,
        transposed: bool,
        saves_fp8_input: bool,
    ) -> Tensor:
        output, input_t, amax = _forward(
            input, weight, bias, state, recipe, transposed, saves_fp8_input
        )
        save(ctx, input, input_t if saves_fp8_input else input, (weight,), amax)
        ctx.state, ctx.call = state, (recipe, transposed, input.shape[-1])
        ctx.dtypes = dtype_if_trained(input), dtype_if_trained(weight), dtype_if_trained(bias)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (recipe, transposed, features), (of_input, of_weight, of_bias) = ctx.call, ctx.dtypes
        input, (weight, scales), amax = restore(ctx, recipe, transposed)
        dx, dw, db = ops.linear_backward(
            grad_output, input, None, weight, scales, amax, ctx.state, recipe, features,
            of_input, of_weight, of_bias,
        )  # fmt: skip
        dw = dw.t() if transposed else dw
        gradients = dx if of_input else None, dw if of_weight else None, db if of_bias else None
        return *gradients, None, None, None, None
