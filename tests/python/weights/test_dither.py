"""The weights that the forward pass sees follow the stored ones, whatever their first grid."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers.pytorch_utils import Conv1D

import ottava
from ottava.weights.dither import is_coarse
from reference import assert_identical, error

E4M3 = torch.float8_e4m3fn


def under_scale(values, scale):
    return (values / scale).to(E4M3).float() * scale


BIRTHS = {
    "fp32": lambda w: w,
    "bf16": lambda w: w.bfloat16().float(),
    "fp16": lambda w: w.half().float(),
    "fp8": lambda w: under_scale(w, 2.0**-10),
    "fp8, any scale": lambda w: under_scale(w, w.abs().max() / 411),
}


def seen(layer):
    """The forward pass's weight, in the stored one's shape."""
    weight = layer.weight
    if isinstance(layer, ottava.experts.GroupedLinear):
        groups, _, size = weight.shape
        eyes = torch.eye(size, device=weight.device).repeat(groups, 1).to(weight.dtype)
        return layer(eyes, size * torch.arange(1, groups + 1)).unflatten(0, (groups, size)).mT
    size = weight.shape[0 if layer.is_transposed else 1]
    product = layer(torch.eye(size, device=weight.device, dtype=weight.dtype))
    return product if layer.is_transposed else product.T


def assert_follows(layer, steps=(1e-7, 1e-5, 1e-3)):
    """A step of 1e-7 flips one code in 10,000, so this takes two million elements."""

    @torch.no_grad()
    def both():
        return torch.stack([seen(layer).float(), layer.state_dict()["weight"].clone().float()])

    start, gradient = both(), torch.randn_like(layer.weight).sign()
    optimizer = ottava.optim.AdamW([layer.weight], weight_decay=0)
    for step in steps:
        optimizer.param_groups[0]["lr"], layer.weight.grad = step, gradient
        optimizer.step()
        watched, stored = ((start - both()) * gradient).flatten(1).mean(1).tolist()
        assert stored == pytest.approx(step, rel=0.1)
        assert 0.7 < watched / stored < 1.4


def linear(values):
    layer = nn.Linear(*values.shape[::-1], False, "meta")
    layer.weight = nn.Parameter(values.clone())
    return layer


@pytest.fixture
def values(device):
    return 0.005 * torch.randn(16384, 128, device=device)


@pytest.mark.parametrize("birth", BIRTHS)
@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_every_recipe(values, recipe, mode, birth):
    assert_follows(ottava.convert(linear(BIRTHS[birth](values)), recipe, weights=mode))


LOADS = {
    "load_state_dict": lambda layer, t: layer.load_state_dict({"weight": t}),
    "assign": lambda layer, t: layer.load_state_dict({"weight": t}, assign=True),
    "data.copy_": lambda layer, t: layer.weight.data.copy_(t),
    "data =": lambda layer, t: setattr(layer.weight, "data", t),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("mode", ottava.weights.MODES)
def test_weights_that_are_loaded_after_convert(values, mode, load):
    layer = ottava.convert(linear(values), weights=mode)
    LOADS[load](layer, BIRTHS["fp8, any scale"](values))
    assert_follows(layer)


@pytest.mark.parametrize("birth", ["bf16", "fp8"])
@pytest.mark.parametrize("mode", ottava.weights.MODES)
@pytest.mark.parametrize("kind", ["bf16", "fp16", "Conv1D", "experts"])
def test_other_dtypes_and_layers(values, kind, mode, birth):
    born = BIRTHS[birth](values)
    if kind == "Conv1D":
        layer = Conv1D(*born.shape).to(born.device)
        layer.weight.data = born.T.contiguous()
    elif kind == "experts":
        layer = ottava.experts.GroupedLinear(4, 128, 4096, born.device)
        layer.weight.data = born.view(4, 4096, 128)
    else:
        layer = linear(born.to(torch.bfloat16 if kind == "bf16" else torch.float16))
    assert_follows(ottava.convert(layer, "blockwise", weights=mode))


def test_a_weight_that_was_one_byte(values):
    layer = ottava.convert(linear(values).requires_grad_(False), weights="packed")
    assert_follows(layer.requires_grad_())


@pytest.mark.parametrize("mode", ottava.weights.MODES)
def test_an_untrained_weight_reads_as_it_did(device, mode):
    values = 0.02 * torch.randn(256, 256, device=device)
    born = BIRTHS["fp8"](values)
    assert torch.equal(seen(ottava.convert(linear(born), "rowwise", weights=mode)), born)
    born = BIRTHS["bf16"](values.sign() * values.abs().clamp(min=1e-5))
    layer = ottava.convert(linear(born.bfloat16()), weights=mode)
    assert torch.equal(layer.weight, born.bfloat16())
    assert torch.equal(layer.state_dict()["weight"].float(), born)
    assert error(seen(layer), born) < 0.028


@pytest.mark.parametrize("size", [16, 1000, 300_000])
def test_only_coarse_values_pay_for_a_wide_dither(size):
    for bound in torch.linspace(1, 2, 17).tolist():
        smooth = torch.randn(size), torch.rand(size), torch.randn(size).clamp(-9, 9) ** 3
        for values in (*smooth, torch.empty(size, dtype=torch.bfloat16).uniform_(-1, 1).float()):
            assert not is_coarse(bound * values)
            assert not is_coarse((bound * values).bfloat16())
        if size > 16:
            assert is_coarse(bound * torch.randn(size).to(E4M3).float())
            assert is_coarse(bound * torch.randn(size).to(torch.float8_e5m2).float())
            assert is_coarse(bound * torch.randint(-7, 8, (size,)))
    assert not is_coarse(torch.zeros(size))


@pytest.mark.parametrize("mode", ottava.weights.MODES)
def test_a_wide_dither_survives_copies_and_resumes(device, mode):
    born = BIRTHS["fp8"](0.02 * torch.randn(64, 64, device=device))
    layer = ottava.convert(linear(born), weights=mode)
    layer.weight.data += 0.02 * torch.randn_like(born)
    assert not is_coarse(layer.weight.detach().float())

    def reloaded(saved):
        file = io.BytesIO()
        torch.save(saved, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    fresh, restarted = (ottava.convert(linear(t), weights=mode) for t in (born + 0.001, born))
    fresh.load_state_dict(reloaded(layer.state_dict()))
    restarted.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    for other in (fresh, restarted, copy.deepcopy(layer), reloaded(layer)):
        assert_identical(seen(other), seen(layer))


@pytest.mark.parametrize("mode", ottava.weights.MODES)
def test_converting_and_loading_inside_compiled_code_still_look_at_the_values(mode):
    born = BIRTHS["fp8"](0.02 * torch.randn(64, 64))

    def run(x):
        layer = ottava.convert(nn.Linear(64, 64, False), weights=mode)
        layer.load_state_dict({"weight": born})
        return layer, layer(x)

    torch.compiler.reset()
    layer, found = torch.compile(run, backend="eager")(torch.eye(64))
    assert layer.state_dict()._metadata[""]["fp8_wide_dither_v1"] == [True]
    assert_identical(found, run(torch.eye(64))[1])


def test_fake_weights_have_no_values_to_look_at():
    with FakeTensorMode():
        layer = ottava.convert(nn.Linear(32, 16))
        layer(torch.randn(4, 32)).sum().backward()
    assert layer.weight.grad.shape == (16, 32)
