"""check under a GradScaler, which makes gradients overflow on purpose."""

import copy

import pytest
import torch
from torch import nn

import ottava
from ottava.experts import GroupedLinear
from ottava.fused import GatedMLP
from reference import assert_identical


def train(model, scaler, device):
    x = torch.randn(33, 40, generator=torch.Generator().manual_seed(1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scales = []
    for _ in range(16):
        with torch.autocast(device.type, torch.float16):
            loss = (model(x).float() - x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return model.state_dict(), scales


def half_pass(layer, dy):
    x = torch.randn(len(dy), 40, device=dy.device, requires_grad=True)
    with torch.autocast(dy.device.type, torch.float16):
        y = layer(x.half())
    y.backward(dy.half())


@pytest.mark.parametrize("against", ["cpu", "bf16"])
def test_skipped_steps_are_counted_and_the_rest_are_checked(recipe, device, against):
    model = nn.Sequential(nn.Linear(40, 40), GatedMLP(40, 48, True), nn.Linear(40, 40))
    model[2].weight.data *= 30  # so that products overflow too, after the loss's gradient has
    model = ottava.convert(model.to(device), recipe)
    first, scaler = (torch.amp.GradScaler(device.type, 2.0**28) for _ in range(2))
    expected, scales = train(copy.deepcopy(model), first, device)
    assert scales[0] < 2**28
    assert len(set(scales)) < len(scales)

    with ottava.check(model, against, scaler=scaler) as checked:
        assert_identical(train(model, scaler, device)[0], expected)
    report = checked.report()
    assert all(row.calls + row.overflows == 16 for row in report.products)
    assert all(bool(row.overflows) == (row.product != "output") for row in report.products)
    assert "the loss scale made overflow" in str(report)
    assert report.as_dict()["fp8/overflows/0/grad_weight"] > 0


@pytest.mark.parametrize("transposed", [False, True])
def test_an_overflow_may_reach_experts(recipe, device, transposed):
    layer = GroupedLinear(3, 32, 32, device, recipe=recipe)
    layer.is_transposed = transposed
    x, dy = torch.randn(2, 50, 32, device=device)
    dy[9, 3] = torch.inf
    with ottava.check(layer, "bf16", scaler=torch.amp.GradScaler(device.type)) as checked:
        layer(x.requires_grad_(), torch.tensor([7, 7, 50])).backward(dy)
    assert sum(bool(row.overflows) for row in checked.report().products) == 2


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("is_given", [False, True])
def test_without_an_enabled_scaler_the_error_points_to_it(device, value, is_given):
    layer = ottava.Linear(40, 24, device=device)
    scaler = torch.amp.GradScaler(device.type, enabled=False) if is_given else None
    with (
        pytest.raises(ottava.CheckError, match="grad_output.*GradScaler.*scaler="),
        ottava.check(layer, scaler=scaler),
    ):
        half_pass(layer, torch.full((3, 24), value, device=device))


def test_a_scaler_excuses_nothing_in_the_forward_pass(device):
    layer = ottava.Linear(40, 24, device=device, dtype=torch.float16)
    layer.weight.data.fill_(1)
    for value, message in ((torch.nan, "input: .* is NaN"), (6e4, "output: .* is infinite")):
        with (
            pytest.raises(ottava.CheckError, match=message),
            ottava.check(layer, scaler=torch.amp.GradScaler(device.type)),
        ):
            layer(layer.weight.new_full((3, 40), value))


@pytest.mark.parametrize(
    ("fault", "after", "value", "message"),
    [
        ("NaN product", 1, 1, "product for grad_input: .* is NaN"),
        ("infinite product", 1, 1, "product for grad_input: .* is infinite"),
        ("zero product", 2, torch.inf, "product for grad_weight: .* lost an overflow"),
        ("zero cast", 2, torch.inf, r"cast of grad_output: element \(1, 2\) .* lost an overflow"),
    ],
)
def test_a_kernel_may_neither_make_nor_lose_an_overflow(plant, fault, after, value, message):
    layer = ottava.Linear(40, 24)
    dy = torch.randn(5, 24)
    dy[1, 2] = value
    plant(fault, after)
    with (
        pytest.raises(ottava.CheckError, match=message),
        ottava.check(layer, scaler=torch.amp.GradScaler("cpu")),
    ):
        half_pass(layer, dy)
