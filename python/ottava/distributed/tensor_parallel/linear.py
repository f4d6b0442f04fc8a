"""An FP8 layer whose weight is a DTensor: tensor and sequence parallelism."""

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ottava._torch.compiler import never_compiled
from ottava.distributed.tensor_parallel.sequence import GatheredInput, Plan, ScatteredOutput
from ottava.nn.autograd import output_dtype
from ottava.nn.functional import linear
from ottava.nn.linear import Linear


def forward(layer: Linear, input: Tensor) -> Tensor:
    """Linear.forward, for a weight that `parallelize_module` has split."""
    weight = layer.weight
    if not (isinstance(weight, DTensor) and isinstance(input, DTensor)):
        raise TypeError(
            "this layer's weight is a DTensor but its input is not: call the module that "
            "fully_shard or parallelize_module was applied to, not its forward method"
        )
    if weight.device_mesh.ndim != 1 or weight.device_mesh != input.device_mesh:
        raise ValueError("an FP8 layer's weight and input must be on one one-dimensional mesh")
    if weight.placements[0] == Shard(0):
        return _by_columns(layer, input, weight)
    if weight.placements[0] == Shard(1):
        return _by_rows(layer, input, weight)
    return _replicated(layer, input, weight)


def _by_columns(layer: Linear, input: DTensor, weight: DTensor) -> DTensor:
    axis = _token_axis(input.placements[0], input)
    if axis is not None:
        return _gather_input(layer, input, weight, axis)
    x = _placed(input, Replicate()).to_local(grad_placements=[Partial()])
    output = _linear(layer, x, weight.to_local(), _local(layer.bias, Shard(0)))
    return _output(output, input, weight, Shard(input.ndim - 1))


def _by_rows(layer: Linear, input: DTensor, weight: DTensor) -> DTensor:
    input = _placed(input, Shard(input.ndim - 1))
    axis = _token_axis(getattr(layer, "_output_placement", None), input)
    if axis is not None:
        return _scatter_output(layer, input, weight, axis)
    output = _linear(layer, input.to_local(), weight.to_local(), None)
    terms = _output(output, input, weight, Partial())
    if layer.bias is None:
        return terms
    return _placed(terms, Replicate()) + layer.bias.to(terms.dtype)  # type: ignore[return-value]


def _replicated(layer: Linear, input: DTensor, weight: DTensor) -> DTensor:
    axis = _token_axis(input.placements[0], input)
    placement = Replicate() if axis is None else Shard(axis)
    gradient = Replicate() if axis is None else Partial()
    w, bias = (_local(p, Replicate(), gradient) for p in (weight, layer.bias))
    assert w is not None
    output = _linear(layer, _placed(input, placement).to_local(), w, bias)
    return _output(output, input, weight, placement)


def _linear(layer: Linear, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, w, bias, layer.running_recipe, layer.state_on(x.device))


@never_compiled
def _gather_input(layer: Linear, input: DTensor, weight: DTensor, axis: int) -> DTensor:
    x, bias = input.to_local(), _local(layer.bias, Shard(0))
    plan = _plan(layer, x, input.device_mesh, list(x.shape[:-1]), axis)
    output = GatheredInput.apply(x, weight.to_local(), bias, plan, torch.is_grad_enabled(), layer)  # type: ignore[no-untyped-call]
    return _output(output, input, weight, Shard(input.ndim - 1))


@never_compiled
def _scatter_output(layer: Linear, input: DTensor, weight: DTensor, axis: int) -> DTensor:
    x, bias, tokens = input.to_local(), _local(layer.bias, Replicate()), list(input.shape[:-1])
    tokens[axis] //= input.device_mesh.size()
    plan = _plan(layer, x, input.device_mesh, tokens, axis)
    output = ScatteredOutput.apply(x, weight.to_local(), bias, plan, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return _output(output, input, weight, Shard(axis))


def _plan(layer: Linear, x: Tensor, mesh: DeviceMesh, tokens: list[int], axis: int) -> Plan:
    recipe, state = layer.running_recipe.on(x.device), layer.state_on(x.device)
    return Plan(recipe, state, mesh.get_group(), tuple(tokens), axis, output_dtype(x))


def _token_axis(placement: Placement | None, tensor: DTensor) -> int | None:
    """The axis that `placement` splits, if it holds tokens and every rank gets as many."""
    if not isinstance(placement, Shard):
        return None
    axis = placement.dim % tensor.ndim
    even = tensor.shape[axis] % tensor.device_mesh.size() == 0
    return axis if even and axis != tensor.ndim - 1 else None


def _placed(tensor: DTensor, placement: Placement) -> DTensor:
    if tensor.placements[0] == placement:
        return tensor
    return tensor.redistribute(placements=[placement])


def _local(
    parameter: Tensor | None, placement: Placement, gradient: Placement | None = None
) -> Tensor | None:
    if not isinstance(parameter, DTensor):
        return parameter
    return _placed(parameter, placement).to_local(grad_placements=[gradient or placement])


def _output(local: Tensor, input: DTensor, weight: DTensor, placement: Placement) -> DTensor:
    shape = torch.Size((*input.shape[:-1], weight.shape[0]))
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(local, input.device_mesh, [placement], shape=shape, stride=stride)
