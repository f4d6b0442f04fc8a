"""A layer's autograd glue: one operator call forward, and one backward."""

from typing import Any

import torch
from torch import Tensor

from ottava._autograd import is_exporting, needs_autograd
from ottava._checks import require_tensor
from ottava._ops import ops
from ottava.nested import map_rows
from ottava.recipe import Recipe, resolved_text
from ottava.weights import backward_operand, forward_operand

_forward = ops.linear_forward.default
_backward = ops.linear_backward.default


def output_dtype(input: Tensor) -> torch.dtype:
    """The dtype that nn.Linear would return."""
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return input.dtype


def refuse_double_backward() -> None:
    """For a backward pass, whose own graph would silently lack the FP8 products."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "an FP8 layer cannot be differentiated twice (create_graph=True); exclude it"
        )


def _run(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    transposed: bool,
    save_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    data, scales = forward_operand(weight, recipe, transposed)
    out_features = weight.shape[1 if transposed else 0]
    results: tuple[Tensor, Tensor, Tensor] = _forward(
        input, data, scales, bias, state, recipe, out_features, output_dtype(input), save_input
    )
    return results


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        recipe: str,
        saves_fp8_input: bool,
        transposed: bool,
    ) -> Tensor:
        wants_dx, wants_dw = input.requires_grad, weight.requires_grad
        save_fp8 = wants_dw and saves_fp8_input
        output, saved, amax = _run(input, weight, bias, state, recipe, transposed, save_fp8)
        # The parameter is saved, not its FP8 transpose, which FSDP2 could not free.
        kept_input = saved if save_fp8 else input if wants_dw else None
        ctx.save_for_backward(kept_input, weight if wants_dx else None, amax)
        ctx.state = state
        ctx.arguments = (
            recipe,
            transposed,
            input.shape[-1],
            input.dtype if wants_dx else None,
            weight.dtype if wants_dw else None,
            bias.dtype if bias is not None and bias.requires_grad else None,
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        input, weight, amax = ctx.saved_tensors
        recipe, transposed, in_features, dx_dtype, dw_dtype, db_dtype = ctx.arguments
        scales = None
        if weight is not None:
            weight, scales = backward_operand(weight, recipe, transposed)
        dx, dw, db = _backward(
            grad_output, input, None, weight, scales, amax, ctx.state, recipe, in_features,
            dx_dtype, dw_dtype, db_dtype,
        )  # fmt: skip
        return (
            None if dx_dtype is None else dx,
            None if dw_dtype is None else dw.t() if transposed else dw,
            None if db_dtype is None else db,
            None,
            None,
            None,
            None,
        )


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
        output: Tensor = ops.linear(input, weight, bias, state, recipe.text, transposed)
        return output
    return _linear(input, weight, bias, state, recipe, transposed)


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
        return _run(input, weight, bias, state, text, transposed, False)[0]
    output: Tensor = _LinearFunction.apply(  # type: ignore[no-untyped-call]
        input, weight, bias, state, text, recipe.saves_fp8_input, transposed
    )
    return output


# torch.export keeps this operator whole, where it would drop an autograd Function's backward pass.
torch.library.define(
    "ottava::linear",
    "(Tensor input, Tensor weight, Tensor? bias, Tensor? state, str recipe, bool transposed) "
    "-> Tensor",
)


@torch.library.impl("ottava::linear", "CompositeImplicitAutograd")
def _(*arguments: Any) -> Tensor:
    input, weight, bias, state, text, transposed = arguments
    return _linear(input, weight, bias, state, Recipe.named(text), transposed)
