"""ottava's AdamW on cached and packed weights."""

import copy
import io

import pytest
import torch
from torch import nn

import ottava
from ottava.optim import STATES, AdamW
from reference import assert_identical, error


def network(device, dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(100, 50), nn.GELU(), nn.Linear(50, 144)).to(device, dtype)


def train(model, optimizer, steps):
    weight = model[0].weight
    for step in steps:
        x = torch.randn(8, 100, generator=torch.Generator().manual_seed(step))
        model(x.to(weight.device, weight.dtype)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_cached_weights_step_as_plain_ones_do(device):
    plain = ottava.convert(network(device))
    cached = ottava.convert(copy.deepcopy(plain), weights="cached")
    for model in (plain, cached):
        train(model, AdamW(model.parameters(), 1e-2), range(4))
    assert_identical(cached.state_dict(), plain.state_dict())


@pytest.mark.parametrize("states", STATES)
def test_a_packed_step_is_the_fp32_step_rounded_once(device, recipe, states):
    shapes = [(50, 100), (3, 7), (130, 160)]
    layers = [
        ottava.convert(nn.Linear(*shape[::-1], False, device), recipe, weights="packed")
        for shape in shapes
    ]
    nn.init.zeros_(layers[1].weight)  # its scale must grow by a hundred binades
    twins = [nn.Parameter(torch.empty(shape, device=device)) for shape in shapes]
    weights = [layer.weight for layer in layers]
    optimizers = [AdamW(each, 0.05, states=states, amsgrad=True) for each in (weights, twins)]
    for _ in range(4):
        for weight, twin in zip(weights, twins, strict=True):
            twin.data.copy_(weight)
            weight.grad = twin.grad = torch.randn_like(twin)
        for optimizer in optimizers:
            optimizer.step()
        for weight, twin in zip(weights, twins, strict=True):
            step = twin.abs().clamp(min=twin.abs().max() / 64) * 2**-10
            assert ((weight - twin).abs() <= step).all()
    assert_identical(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    for layer in layers:
        fresh = copy.deepcopy(layer)
        fresh.load_state_dict(layer.state_dict())
        assert torch.equal(fresh.weight.store.codes, layer.weight.store.codes)


def test_updates_far_under_a_step_add_up(device):
    layer = nn.Linear(128, 128, False, device, torch.bfloat16)
    nn.init.uniform_(layer.weight, 1, 2)
    start = ottava.convert(layer, weights="packed").weight.detach().float()
    optimizer = AdamW(layer.parameters(), 1e-5, weight_decay=0, states="fp32")
    layer.weight.grad = torch.ones_like(layer.weight)
    for _ in range(100):
        optimizer.step()
    assert (start - layer.state_dict()["weight"]).mean() == pytest.approx(1e-3, rel=0.02)


def test_weights_without_updates_do_not_drift(device, recipe):
    layer = ottava.convert(nn.Linear(64, 40, False, device), recipe, weights="packed")
    start = layer.weight.detach().clone()
    optimizer = AdamW(layer.parameters(), 0.02, weight_decay=0)
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[0, 0] = -1  # takes the scale up twice
    for _ in range(20):
        optimizer.step()
    assert error(layer.state_dict()["weight"][1:], start[1:]) < 2e-4


def test_a_skipped_step_leaves_a_packed_weight_alone(device):
    layer = ottava.convert(nn.Linear(64, 40, False, device), "mxfp8", weights="packed")
    start = copy.deepcopy(layer.state_dict())
    layer.weight.grad = torch.full_like(layer.weight, float("inf"))
    AdamW(layer.parameters()).step()
    assert_identical(layer.state_dict(), start)


def test_one_optimizer_steps_all_modes_and_an_unfrozen_weight(device):
    layers = [nn.Linear(32, 32, False, device) for _ in range(4)]
    optimizer = AdamW([layer.weight for layer in layers], 1e-3, weight_decay=0, grads="fp16")
    layers[3].requires_grad_(False)
    for layer, mode in zip(layers, ["packed", "plain", "cached", "packed"], strict=True):
        ottava.convert(layer, weights=mode).requires_grad_()
    before = [layer.weight.detach() + 0 for layer in layers]
    for sign, layer in zip([1, -1, -1, 1], layers, strict=True):
        (sign * layer(torch.ones(1, 32, device=device))).sum().backward()
    optimizer.step()
    moved = [(old - layer.weight).mean().item() for old, layer in zip(before, layers, strict=True)]
    assert moved == pytest.approx([1e-3, -1e-3, -1e-3, 1e-3], rel=0.02)


@pytest.mark.parametrize("optimizer", [AdamW, torch.optim.AdamW])
def test_a_packed_run_resumes_bit_for_bit(device, recipe, optimizer):
    def start():
        model = ottava.convert(network(device), recipe, weights="packed")
        return model, optimizer(model.parameters(), 1e-2)

    first, second, file = start(), start(), io.BytesIO()
    train(*first, range(10))
    torch.save([part.state_dict() for part in first], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(second, saved, strict=True):
        part.load_state_dict(state)
    for run in (first, second):
        train(*run, range(10, 20))
    assert_identical(first[0].state_dict(), second[0].state_dict())


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.5), (0.0, 0.0)])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_no_step_outruns_the_scale(device, recipe, betas, states):
    """The scale is found from few elements; one that moves furthest from far below must count."""
    layer = nn.Linear(2048, 2, False, device)
    nn.init.zeros_(layer.weight)[:, 0].data.fill_(1)
    weight = ottava.convert(layer, recipe, weights="packed").weight
    twin = nn.Parameter(weight.detach().clone())
    optimizers = [AdamW([each], 1e-6, betas, states=states) for each in (weight, twin)]
    # Under a small beta2 the last step lives on momentum; else on a gradient after a calm.
    for size, lr in [(1e-3, 1e-6)] * 8 + [(1.0, 1e-6 if betas[1] == 0.5 else 2.0)] + [(0, 2.0)] * 6:
        twin.data.copy_(weight)
        weight.grad = twin.grad = torch.zeros_like(twin)
        twin.grad[1, 2000] = size
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        assert (weight - twin).abs().max() <= twin.abs().max() * 2**-10
