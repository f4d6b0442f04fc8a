"""The fused operators, called directly."""

import pytest
import torch

from ottava._ops import ops

TOKENS, WIDTH, HIDDEN = 5, 8, 12


def calls(device, recipe):
    """A right call of each operator, for a norm and a gated MLP."""

    def random(*shape):
        return torch.randn(shape, device=device)

    x, gain = random(TOKENS, WIDTH), random(WIDTH)
    weights = [random(HIDDEN, WIDTH), random(HIDDEN, WIDTH), random(WIDTH, HIDDEN)]
    biases = [random(len(weight)) for weight in weights]
    states = [torch.zeros(3, 18, device=device) for _ in weights if recipe == "delayed"]
    norm = [x, gain, 1e-5, 0.0, torch.float32, recipe]
    y, amax = ops.rms_norm_forward(*norm)
    forward = [y, amax, weights, [None] * 3, biases, states, recipe, [HIDDEN, HIDDEN, WIDTH]]
    forward += ["silu", torch.float32, False]
    outputs, _, amaxes = ops.fused_forward(*forward)
    backward = [outputs, x, gain, 1e-5, 0.0, weights, [None] * 3, amaxes, states, recipe, "silu"]
    backward += [WIDTH, torch.float32, True, *([t.clone() for t in ts] for ts in (weights, biases))]
    return {
        "rms_norm_forward": norm,
        "rms_norm_backward": [y, x, gain, 1e-5, 0.0, True, True],
        "fused_forward": forward,
        "fused_backward": backward,
    }


def spoilt(value):
    """Values that cannot be right in the place of this one."""
    if isinstance(value, torch.Tensor) and value.numel() > 1:
        yield from (value.double(), value.long(), value.byte())
        if value.numel() > 2:  # a layer whose weight came cast has one amax, not two
            yield value.flatten()[0]
        yield torch.cat([value, value[..., :1]], -1)
        freed = value.clone()
        freed.untyped_storage().resize_(0)
        yield freed
    elif isinstance(value, list) and value:
        yield from ([], value[:-1])
        for i, item in enumerate(value):
            yield from ([*value[:i], bad, *value[i + 1 :]] for bad in spoilt(item))
    elif isinstance(value, torch.dtype):
        yield torch.int32
    elif isinstance(value, str):
        yield "nothing"
    elif type(value) is int:
        yield from (-1, 0, value + 1, 2**62)


OPERATORS = ["rms_norm_forward", "rms_norm_backward", "fused_forward", "fused_backward"]


@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
@pytest.mark.parametrize("name", OPERATORS)
def test_each_wrong_argument_raises(device, name, recipe):
    right, accepted = calls(device, recipe)[name], []
    for i, argument in enumerate(right):
        for j, bad in enumerate(spoilt(argument)):
            try:
                getattr(ops, name)(*right[:i], bad, *right[i + 1 :])
            except (ValueError, RuntimeError):
                continue
            accepted.append((i, j))
    assert accepted == []


@pytest.mark.parametrize("name", OPERATORS)
def test_schemas_and_fakes_tell_the_truth(device, name, recipe):
    operator = getattr(ops, name)
    tests = ("test_schema", "test_faketensor")
    torch.library.opcheck(operator, tuple(calls(device, recipe)[name]), test_utils=tests)
