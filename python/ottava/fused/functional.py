"""Autograd glue for a norm, a gate and layers that run together: one operator call each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.autograd import apply, needs_autograd
from ottava.nn.autograd import dtype_if_trained, output_dtype, refuse_double_backward, restore, save
from ottava.nn.linear import Linear
from ottava.recipe import resolved_text
from ottava.weights import backward_operand, forward_operand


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
        output, amax = ops.rms_norm_forward(input, weight, epsilon, offset, dtype, recipe)
        ctx.mark_non_differentiable(amax)
        ctx.save_for_backward(input, weight)
        ctx.arguments = epsilon, offset, input.requires_grad, dtype_if_trained(weight) is not None
        return output, amax

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        epsilon, offset, of_input, of_weight = ctx.arguments
        input, weight = ctx.saved_tensors
        dx, dw = ops.rms_norm_backward(
            grad_output, input, weight, epsilon, offset, of_input, of_weight
        )
        return dx if of_input else None, dw if of_weight else None, None, None, None, None


def normalize(input: Tensor, norm: Norm, layer: Linear | None = None) -> Normalized:
    """Applies a norm, and takes the amaxes with which `layer` casts the result."""
    recipe = None if layer is None else resolved_text(layer.recipe.text, input.device)
    arguments = input, norm.weight, norm.epsilon, norm.offset, norm.dtype, recipe
    output, amax = (
        apply(_NormFunction, *arguments) if needs_autograd() else ops.rms_norm_forward(*arguments)
    )
    return Normalized(output, amax, input, norm)


class _GateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(projected)
        ctx.activation = activation
        return ops.gate_forward(projected, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        return ops.gate_backward(grad_output, ctx.saved_tensors[0], ctx.activation), None


def gate(projected: Tensor, activation: str) -> Tensor:
    """activation(first half) * second half, along the last axis. Saves only its input."""
    arguments = projected, activation
    hidden: Tensor = (
        apply(_GateFunction, *arguments) if needs_autograd() else ops.gate_forward(*arguments)
    )
    return hidden


class _Call(NamedTuple):
    """The arguments of fused layers that are not tensors."""

    recipe: str
    activation: str | None
    layer_count: int
    saves_fp8_input: bool = False
    epsilon: float | None = None  # of the norm that backward runs again, if there is one
    offset: float = 0.0

    @property
    def sharing(self) -> int:
        """How many of the layers take the input: all but a gated MLP's last."""
        return self.layer_count - 1 if self.activation else self.layer_count


def _forward(
    call: _Call, input: Tensor, amax: Tensor | None, tensors: Sequence[Any]
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """Runs the layers. `tensors` holds their weights, then biases, then any scale states."""
    count = call.layer_count
    weights, biases, states = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
    operands = [forward_operand(weight, call.recipe) for weight in weights]
    return ops.fused_forward(
        input, amax, [data for data, _ in operands], [scales for _, scales in operands],
        list(biases), list(states), call.recipe, [weight.shape[0] for weight in weights],
        call.activation, output_dtype(input), call.saves_fp8_input,
    )  # fmt: skip


class _LayersFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        call: _Call,
        amax: Tensor | None,
        norm_input: Tensor | None,
        norm_weight: Tensor | None,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        outputs, input_t, amaxes = _forward(call, input, amax, tensors)
        count, sharing = call.layer_count, call.sharing
        for_wgrad = input_t if call.saves_fp8_input else input if norm_input is None else norm_input
        # A gated MLP's backward always needs its last weight, and what went into the gate.
        gated = (tensors[sharing], *outputs[:sharing]) if call.activation else ()
        save(ctx, input, for_wgrad, tensors[:sharing], norm_weight, *amaxes, *gated)
        ctx.call, ctx.states = call, list(tensors[2 * count :])
        ctx.input = input.shape[-1], input.dtype, input.requires_grad
        ctx.gradients = [
            (tuple(each.shape), each.dtype) if dtype_if_trained(each) else None
            for each in tensors[: 2 * count]
        ]
        return tuple(outputs[sharing:] if call.activation else outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        call, (in_features, input_dtype, of_input) = ctx.call, ctx.input
        input, *saved = restore(ctx, call.recipe)
        operands, (norm_weight, *others) = saved[: call.sharing], saved[call.sharing :]
        amaxes, gated = others[: call.layer_count], others[call.layer_count :]
        if gated:
            operands = [*operands, backward_operand(gated[0], call.recipe)]
        like = grad_outputs[0]
        gradients = [
            like.new_empty(0) if wanted is None else like.new_empty(wanted[0], dtype=wanted[1])
            for wanted in ctx.gradients
        ]
        dx = ops.fused_backward(
            signals=[*gated[1:], *grad_outputs],
            input=input,
            norm_weight=norm_weight,
            epsilon=call.epsilon,
            offset=call.offset,
            weights=[data for data, _ in operands],
            weight_scales=[scales for _, scales in operands],
            amaxes=amaxes,
            states=ctx.states,
            recipe=call.recipe,
            activation=call.activation,
            in_features=in_features,
            input_dtype=input_dtype,
            of_input=of_input,
            grad_weights=gradients[: call.layer_count],
            grad_biases=gradients[call.layer_count :],
        )
        pairs = zip(gradients, ctx.gradients, strict=True)
        of_parameters = [gradient if wanted else None for gradient, wanted in pairs]
        of_states = [None for _ in ctx.states]
        return dx if of_input else None, None, None, None, None, *of_parameters, *of_states


def run_layers(
    input: Tensor | Normalized, layers: Sequence[Linear], activation: str | None = None
) -> tuple[Tensor, ...]:
    """The outputs of FP8 layers of one recipe that share an input.

    With an activation, they are a gated MLP's gate, up (or those two merged) and down, and only
    the last one's output is returned.
    """
    x, amax = (input.output, input.amax) if isinstance(input, Normalized) else (input, None)
    recipe, count = layers[0].running_recipe, len(layers)
    text = resolved_text(recipe.text, x.device)
    tensors = [
        *(layer.weight for layer in layers),
        *(layer.bias for layer in layers),
        *(layer.state_on(x.device) for layer in layers if recipe.is_delayed),
    ]
    if not needs_autograd():
        outputs = _forward(_Call(text, activation, count), x, amax, tensors)[0]
        return tuple(outputs[-1:] if activation else outputs)

    norm_input = norm_weight = None
    if isinstance(input, Normalized):  # these take their gradients from the norm's own backward
        norm, norm_input = input.norm, input.source.detach()
        norm_weight = None if norm.weight is None else norm.weight.detach()
        call = _Call(text, activation, count, False, norm.epsilon, norm.offset)
    else:
        sharing = layers[:-1] if activation else layers
        is_trained = any(layer.weight.requires_grad for layer in sharing)
        call = _Call(text, activation, count, recipe.saves_fp8_input and is_trained)
    results: tuple[Tensor, ...] = apply(
        _LayersFunction, x, call, amax, norm_input, norm_weight, *tensors
    )
    return results
