"""A frozen weight takes one byte while that loses nothing that was written to it."""

import copy

import peft
import pytest
import torch
from torch import nn

import ottava
from reference import error, share


def frozen(device, dtype=torch.float32, side=256):
    layer = nn.Linear(side, side, False, device, dtype).requires_grad_(False)
    layer.weight.copy_(0.02 * torch.randn(side, side))
    return layer


def bytes_each(layer):
    return ottava.summary(layer).layers[0].bytes // layer.weight.numel()


def adapted(base, size):
    """Under an adapter whose norm is `size` times the weight's."""
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(base), config)
    layer = model.base_model.model[0]
    layer.lora_B["default"].weight.data *= (
        size * base.weight.norm() / layer.get_delta_weight("default").norm()
    )
    return model, layer


@torch.no_grad()
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("size", [0.003, 0.01, 0.02, 0.03, 0.1])
def test_a_merged_adapter_keeps_its_effect(device, recipe, size, safe_merge):
    model, layer = adapted(frozen(device, side=512), size)
    ottava.convert(model, recipe, weights="packed")
    x, delta = torch.eye(512, device=device), layer.get_delta_weight("default")
    before = layer.base_layer(x)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert share(merged(x) - before, delta.T) == pytest.approx(1, abs=0.15)

    for mode in ottava.weights.MODES:
        loaded = nn.Sequential(frozen(device, side=512))
        loaded.load_state_dict({"0.weight": merged.state_dict()["0.weight"].clone()})
        assert share(loaded(x) - before, delta.T) == pytest.approx(1, abs=0.01)
        ottava.convert(loaded, "rowwise", weights=mode)
        assert share(loaded(x) - before, delta.T) == pytest.approx(1, abs=0.15)
    ottava.convert(merged, recipe, weights="packed")
    assert bytes_each(merged[0]) == 1
    assert share(merged(x) - before, delta.T) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [3e-4, 0.01, 0.3])
def test_merging_and_unmerging_wears_nothing_away(device, dtype, size):
    model, layer = adapted(frozen(device, dtype, 64), size)
    base = ottava.convert(model, weights="packed").base_model.model[0].base_layer
    start = base.weight.float().clone()
    for _ in range(100):
        layer.lora_B["default"].weight.data *= 1.001
        model.merge_adapter()
        base(start.to(dtype))
        assert bytes_each(base) == 2
        model.unmerge_adapter()
        assert bytes_each(base) == 1
    assert error(base.weight.float(), start) < 2e-3


def test_a_checkpoint_loads_whole_and_one_of_codes_in_one_byte(device):
    layer = ottava.convert(frozen(device), weights="packed")
    codes = copy.deepcopy(layer.state_dict())
    trained = codes["weight"] + 1e-4 * torch.randn_like(codes["weight"])
    for assign in (False, True):
        other = copy.deepcopy(layer)
        other.load_state_dict(codes, assign=assign)
        assert bytes_each(other) == 1
        other.load_state_dict({"weight": trained}, assign=assign)
        assert error(other.requires_grad_().weight, trained) < 2**-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: setattr(w, "data", w.data.clone()),
        lambda w: setattr(w, "data", w + 0),
        lambda w: w.copy_(w.clone()),
        lambda w: w.add_(0),
        lambda w: w.neg_().neg_(),
        lambda w: w[3].mul_(1),
    ],
)
def test_a_write_that_changes_nothing_leaves_one_byte(device, dtype, write):
    layer = ottava.convert(frozen(device, dtype, 64), weights="packed")
    start = layer.weight.clone()
    write(layer.weight)
    assert bytes_each(layer) == 1
    assert torch.equal(layer.weight, start)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_small_changes_between_large_ones_add_up(device, is_frozen):
    """As an average that decays and then adds does, and SAM's steps there and back."""
    layer = ottava.convert(frozen(device, side=64), weights="packed").requires_grad_(not is_frozen)
    start, x = layer.weight.detach().clone(), torch.ones(1, 64, device=device)
    target = start * (1 + 0.03 * torch.randn_like(start))
    for _ in range(200):
        if is_frozen:
            layer.weight.data.mul_(0.999).add_(target, alpha=0.001)
        else:
            layer.weight.data += start
            layer.weight.data -= start - 0.000907 * (target - start)
        layer(x)
    assert share(layer.weight - start, (1 - 0.999**200) * (target - start)) == pytest.approx(
        1, abs=0.1
    )
