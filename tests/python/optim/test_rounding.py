"""Where the rounding noise comes from, and the master weights that spare small vectors from it."""

import pytest
import torch
from torch import nn

import ottava
from ottava.optim import AdamW
from reference import assert_identical

HALVES = [torch.bfloat16, torch.float16]


def uniform_weight(device, kind):
    layer = nn.Linear(64, 64, False, device, torch.float16 if kind == "fp16" else torch.bfloat16)
    nn.init.uniform_(layer.weight, 1.25, 1.75)
    return (ottava.convert(layer, weights="packed") if kind == "packed" else layer).weight


def movements(weight, gradient_at, restart, **options):
    """Ours and fp32 AdamW's, over 100 rounds of three steps."""
    start = weight.detach().float().clone()
    twin = nn.Parameter(start.clone())
    ours = AdamW([weight], **options)
    for _ in range(100):
        if restart == "new optimizer":
            ours = AdamW([weight], **options)
        else:
            ours.state.clear()
        theirs = torch.optim.AdamW([twin], **options)
        for _ in range(3):
            weight.grad = gradient_at(start).to(weight.dtype)
            twin.grad = weight.grad.float()
            ours.step()
            theirs.step()
    return weight.detach().float() - start, twin.detach() - start


# The distance between neighbouring values, for weights from 1 to 2.
UNITS = {"bf16": 2**-7, "fp16": 2**-10, "packed": 2**-11}


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize("restart", ["new optimizer", "cleared state"])
def test_restarts_do_not_replay_the_noise(device, kind, restart):
    lr = UNITS[kind] / 20
    found, expected = movements(
        uniform_weight(device, kind), torch.randn_like, restart, lr=lr, weight_decay=0
    )
    # Independent roundings of 300 steps, none longer than lr, have at most this variance.
    assert (found - expected).square().mean() < 300 * lr * UNITS[kind]


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize("gradient_at", [torch.zeros_like, torch.ones_like])
def test_restarts_under_a_constant_gradient_carry_no_element_away(device, kind, gradient_at):
    options = {"lr": UNITS[kind] / 100, "weight_decay": 0.5}
    found, expected = movements(
        uniform_weight(device, kind), gradient_at, "new optimizer", **options
    )
    assert (found - expected).abs().max() <= expected.abs().max() + UNITS[kind]


def test_the_order_of_the_parameters_changes_nothing(device):
    starts, gradients = torch.randn(2, 3, 16, 16, device=device).bfloat16()

    def run(order):
        parameters = [nn.Parameter(start.clone()) for start in starts]
        optimizer = AdamW(parameters[::order])
        for step in range(5):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.roll(step)
            optimizer.step()
        return parameters

    assert_identical(run(1), run(-1))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("lr", [1e-6, 1e-4])
def test_a_small_vector_is_fp32_adamws_rounded_to_nearest(device, dtype, lr):
    parameter = nn.Parameter((1 + torch.randn(500, device=device) / 8).to(dtype))
    twin = nn.Parameter(parameter.detach().float())
    optimizers = AdamW([parameter], lr, states="fp32"), torch.optim.AdamW([twin], lr)
    mean = torch.randn_like(parameter)
    for _ in range(100):
        parameter.grad = mean + torch.randn_like(mean)
        twin.grad = parameter.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    least = (twin.to(dtype).float() - twin).abs()
    assert ((parameter.float() - twin).abs() <= least + 1e-5).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_write_replaces_the_master_weights_that_it_reaches(device, dtype):
    unit = torch.finfo(dtype).eps
    parameter = nn.Parameter(torch.full((4,), 1.5, dtype=dtype, device=device))
    parameter.grad = -torch.ones_like(parameter)
    optimizer = AdamW([parameter], 0.3 * unit, weight_decay=0, states="fp32")
    optimizer.step()
    parameter.data[2:] = 1.25
    optimizer.step()
    assert parameter.tolist() == [1.5 + unit] * 2 + [1.25] * 2


def test_master_weights_follow_a_change_of_dtype(device):
    layer = nn.LayerNorm(8, device=device)
    optimizer = AdamW([layer.weight], 2**-10, weight_decay=0, states="fp32")
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        layer.to(dtype)
        for _ in range(8):
            layer.weight.grad = torch.ones_like(layer.weight)
            optimizer.step()
        assert ("master" in optimizer.state[layer.weight]) == (dtype == torch.bfloat16)
    torch.testing.assert_close(layer.weight, torch.full_like(layer.weight, 1 - 24 * 2**-10))


def test_a_model_with_biases_and_norms_takes_6_2_bytes_a_parameter(device):
    model = nn.Sequential(nn.Embedding(64, 256), nn.LayerNorm(256), nn.Linear(256, 256))
    model.to(device, torch.bfloat16)
    optimizer = AdamW(model.parameters())
    model(torch.arange(4, device=device)).sum().backward()
    optimizer.step()
    held = [tensor for state in optimizer.state.values() for tensor in state.values()]
    held += [tensor for p in model.parameters() for tensor in (p, p.grad)]
    assert sum(t.nbytes for t in held) <= 6.2 * sum(p.numel() for p in model.parameters())
