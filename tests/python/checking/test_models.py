"""check on fused blocks, held weights and experts."""

import copy

import pytest
import torch
from torch import nn

import ottava
from ottava.experts import GroupedLinear
from ottava.fused import GatedMLP, fusion_notes
from ottava.weights.modes import MODES
from reference import assert_identical, error, passes

each_mode = pytest.mark.parametrize("weights", MODES)


def mlp(recipe, weights, device="cpu"):
    block = GatedMLP(64, 96, norm=nn.RMSNorm(64))
    block.up_proj.weight.data[3, 5] = 1e5
    return ottava.convert(block.to(device), recipe, weights=weights)


@each_mode
def test_a_fused_block_stays_fused_and_each_layer_has_its_name(recipe, weights, device):
    block = mlp(recipe, weights, device)
    x, dy = torch.randn(2, 30, 64, device=device)
    expected = passes(copy.deepcopy(block), x, dy)
    with ottava.check(block, "bf16") as checked:
        assert set(fusion_notes(block).values()) == {"fused"}
        assert_identical(passes(block, x, dy), expected)

    report = checked.report()
    assert len(report.products) == 9
    assert all(row.calls == 1 and not row.partial_calls for row in report.products)
    worst, *others = [row for row in report.operands if row.operand == "weight"]
    assert (worst.layer, len(others)) == ("up_proj", 2)
    assert worst.underflow > 10 * max(row.underflow for row in others)


@pytest.mark.parametrize("fault", ["high amax", "low amax"])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_a_wrong_amax_from_a_fused_norm_is_caught(plant, name, fault):
    block = mlp(name, "plain")
    plant(fault)
    with pytest.raises(ottava.CheckError, match="cast of input: scale"), ottava.check(block):
        block(torch.randn(30, 64))


def test_a_stale_cached_weight_is_caught():
    layer = ottava.convert(nn.Linear(32, 32), weights="cached")
    x = torch.randn(4, 32)
    layer(x)
    layer.weight.store.values[2, 3] *= -1  # behind the cache's back
    with (
        pytest.raises(ottava.CheckError, match=r"cast of weight: code \(2, 3\)"),
        ottava.check(layer),
    ):
        layer(x)


@pytest.mark.parametrize("after", range(3))
def test_a_wrong_product_of_any_expert_is_caught(plant, after):
    model = nn.ModuleDict({"experts": GroupedLinear(3, 40, 24)})
    plant("wrong product", after)
    with pytest.raises(ottava.CheckError, match="layer experts, .* output"), ottava.check(model):
        model.experts(torch.randn(30, 40), torch.tensor([4, 20, 30]))


@each_mode
def test_the_cost_to_experts_is_that_of_their_results(recipe, weights, device):
    layer = ottava.convert(GroupedLinear(3, 40, 24, device), recipe, weights=weights)
    x, dy = torch.randn(50, 40, device=device), torch.randn(50, 24, device=device)
    with ottava.check(layer, "bf16") as checked:
        y = layer(x.requires_grad_(), torch.tensor([7, 7, 50]))
        actual = (y, *torch.autograd.grad(y, (x, layer.weight), dy))

    weight = layer.weight.detach().clone().requires_grad_()
    y = torch.cat([x[:7] @ weight[0].T, x[7:] @ weight[2].T])
    exact = (y, *torch.autograd.grad(y, (x, weight), dy))
    found = {row.product: row.relative_error for row in checked.report().products}
    names = ("output", "grad_input", "grad_weight")
    assert found == pytest.approx(
        dict(zip(names, map(error, actual, exact), strict=True)), rel=0.01
    )
