"""Autograd glue for a norm, a gate and layers that run together: one operator call each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._autograd import needs_autograd
from ottava._ops import ops
from ottava.functional import output_dtype, refuse_double_backward
from ottava.linear import Linear
from ottava.recipe import resolved_text
from ottava.weights import backward_operand, forward_operand

_norm_forward = ops.rms_norm_forward.default
_norm_backward = ops.rms_norm_backward.default
_gate_forward = ops.gate_forward.default
_gate_backward = ops.gate_backward.default
_forward = ops.fused_forward.default
_backward = ops.fused_backward.default


class Norm(NamedTuple):
    """input / sqrt(mean(input²) + epsilon) * (weight + offset), in `dtype`."""

    weight: Tensor | None
    epsilon: float
    offset: float
    dtype: torch.dtype


class Normalized(NamedTuple):
    """A norm's output, with what its cast needs and what makes it again in backward."""

    output: Tensor
    amax: Tensor
    source: Tensor
    norm: Norm


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        epsilon: float,
        offset: float,
        dtype: torch.dtype,
        recipe: str | None,
    ) -> tuple[Tensor, Tensor]:
        output, amax = _norm_forward(input, weight, epsilon, offset, dtype, recipe)
        ctx.mark_non_differentiable(amax)
        ctx.save_for_backward(input, weight)
        ctx.arguments = epsilon, offset, input.requires_grad, _is_trained(weight)
        return output, amax

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        epsilon, offset, of_input, of_weight = ctx.arguments
        input, weight = ctx.saved_tensors
        dx, dw = _norm_backward(grad_output, input, weight, epsilon, offset, of_input, of_weight)
        return dx if of_input else None, dw if of_weight else None, None, None, None, None


def normalize(input: Tensor, norm: Norm, layer: Linear | None = None) -> Normalized:
    """Applies a norm, and takes the amaxes with which `layer` casts the result."""
    recipe = None if layer is None else resolved_text(layer.recipe.text, input.device)
    run = _NormFunction.apply if needs_autograd() else _norm_forward
    output, amax = run(input, norm.weight, norm.epsilon, norm.offset, norm.dtype, recipe)
    return Normalized(output, amax, input, norm)


class _GateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, activation: str) -> Any:
        ctx.save_for_backward(projected)
        ctx.activation = activation
        return _gate_forward(projected, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        return _gate_backward(grad_output, ctx.saved_tensors[0], ctx.activation), None


def gate(projected: Tensor, activation: str) -> Tensor:
    """activation(first half) * second half, along the last axis. Saves only its input."""
    run = _GateFunction.apply if needs_autograd() else _gate_forward
    hidden: Tensor = run(projected, activation)
    return hidden


def _is_trained(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _run(
    input: Tensor,
    amax: Tensor | None,
    tensors: Sequence[Any],
    count: int,
    recipe: str,
    activation: str | None,
    save_input: bool,
) -> Any:
    """`tensors` holds the weights of `count` layers, then their biases, then any scale states."""
    weights = tensors[:count]
    operands = [forward_operand(weight, recipe) for weight in weights]
    return _forward(
        input, amax, [data for data, _ in operands], [scales for _, scales in operands],
        list(tensors[count : 2 * count]), list(tensors[2 * count :]), recipe,
        [weight.shape[0] for weight in weights], activation, output_dtype(input), save_input,
    )  # fmt: skip


class _LayersFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        amax: Tensor | None,
        source: Tensor | None,
        norm_weight: Tensor | None,
        epsilon: float | None,
        offset: float,
        recipe: str,
        saves_fp8_input: bool,
        activation: str | None,
        count: int,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        weights, biases = tensors[:count], tensors[count : 2 * count]
        sharing = count - 1 if activation else count
        keep_input = any(weight.requires_grad for weight in weights[:sharing])
        save_fp8 = keep_input and saves_fp8_input and source is None
        outputs, saved, amaxes = _run(input, amax, tensors, count, recipe, activation, save_fp8)

        # Parameters are saved, not their FP8 transposes, which FSDP2 could not free.
        kept_weights = [weight if input.requires_grad else None for weight in weights[:sharing]]
        ctx.save_for_backward(
            saved if save_fp8 else None if not keep_input else input if source is None else source,
            norm_weight,
            *kept_weights,
            *weights[sharing:],
            *amaxes,
            *(outputs[:sharing] if activation else ()),
        )
        ctx.states = list(tensors[2 * count :])
        ctx.norm = epsilon, offset
        ctx.arguments = recipe, activation, input.shape[-1], input.dtype, input.requires_grad
        ctx.gradients = [
            (tuple(parameter.shape), parameter.dtype) if _is_trained(parameter) else None
            for parameter in (*weights, *biases)
        ]
        return tuple(outputs[sharing:] if activation else outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        input, norm_weight, *saved = ctx.saved_tensors
        recipe, *_, of_input = ctx.arguments
        count = len(ctx.gradients) // 2
        operands = [
            (None, None) if weight is None else backward_operand(weight, recipe)
            for weight in saved[:count]
        ]
        like = grad_outputs[0]
        gradients = [
            like.new_empty(0) if form is None else like.new_empty(form[0], dtype=form[1])
            for form in ctx.gradients
        ]
        dx = _backward(
            [*saved[2 * count :], *grad_outputs], input, norm_weight, *ctx.norm,
            [data for data, _ in operands], [scales for _, scales in operands],
            saved[count : 2 * count], ctx.states, *ctx.arguments,
            gradients[:count], gradients[count:],
        )  # fmt: skip
        return (
            dx if of_input else None,
            *[None] * 9,
            *(grad if form else None for grad, form in zip(gradients, ctx.gradients, strict=True)),
            *[None] * len(ctx.states),
        )


def run_layers(
    input: Tensor | Normalized, layers: Sequence[Linear], activation: str | None = None
) -> tuple[Tensor, ...]:
    """The outputs of FP8 layers of one recipe that share an input.

    With an activation, they are a gated MLP's gate, up (or those two merged) and down, and only
    the last one's output is returned.
    """
    x, normalized = (input.output, input) if isinstance(input, Normalized) else (input, None)
    recipe = layers[0].running_recipe
    text = resolved_text(recipe.text, x.device)
    tensors = [
        *(layer.weight for layer in layers),
        *(layer.bias for layer in layers),
        *(layer.state_on(x.device) for layer in layers if recipe.is_delayed),
    ]
    amax = None if normalized is None else normalized.amax
    if not needs_autograd():
        outputs = _run(x, amax, tensors, len(layers), text, activation, False)[0]
        return tuple(outputs[-1:] if activation else outputs)

    origin: tuple[Tensor | None, Tensor | None, float | None, float] = (None, None, None, 0.0)
    if normalized is not None:  # these take their gradients from the norm's own backward pass
        norm = normalized.norm
        weight = None if norm.weight is None else norm.weight.detach()
        origin = (normalized.source.detach(), weight, norm.epsilon, norm.offset)
    results: tuple[Tensor, ...] = _LayersFunction.apply(  # type: ignore[no-untyped-call]
        x, amax, *origin, text, recipe.saves_fp8_input, activation, len(layers), *tensors
    )
    return results
