"""Layers whose weight is another library's tensor subclass are left alone."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import ottava
from ottava.weights import MODES
from reference import assert_identical, error

quantization = pytest.importorskip("torchao.quantization")


class Doubled(torch.Tensor):
    """Stands for twice the values that it holds."""

    def __new__(cls, half):
        return cls._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, device=half.device)

    def __init__(self, half):
        self.held = half

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].held)
        return func(*tree_map_only(cls, lambda each: 2 * each.held, args), **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


def make_foreign(module, name="weight"):
    setattr(module, name, nn.Parameter(Doubled(getattr(module, name).detach() / 2), False))


def row(model, name):
    return next(layer for layer in ottava.summary(model).layers if layer.name == name)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
@pytest.mark.parametrize("weights", MODES)
@pytest.mark.parametrize("converted_first", [False, True])
def test_torchao_quantises_before_or_after_convert(config, weights, converted_first, device):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(device)
    x = torch.randn(8, 64, device=device)
    expected = model(x)
    if converted_first:
        ottava.convert(model, weights=weights)
    quantization.quantize_(model, getattr(quantization, config)(), lambda _, name: name == "0")
    for _ in range(2):
        assert_identical(model[0](x), F.linear(x, model[0].weight, model[0].bias))
        assert error(model(x), expected) < 0.06
        first = row(model, "0")
        assert (first.recipe, first.note[:16]) == (None, "holds torchao's ")
        assert first.bytes < 2 * first.parameters
        ottava.convert(model, weights=weights)
    assert row(model, "2").recipe
    with ottava.check(model):
        model(x)


def test_a_compiled_model_leaves_the_layer_alone_too(device):
    torch.compiler.reset()
    model = ottava.convert(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name == "0")
    x = torch.randn(8, 64, device=device)
    with torch.no_grad():
        assert_identical(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("family", "name", "weight"),
    [
        ("llama", "model.layers.0.mlp.up_proj", "weight"),
        ("gpt2", "transformer.h.0.mlp.c_fc", "weight"),
        ("mixtral", "model.layers.0.mlp.experts", "down_proj"),
    ],
)
@pytest.mark.parametrize("converted_first", [False, True])
def test_fused_blocks_conv1d_and_experts(tiny, batch, family, name, weight, converted_first):
    model = tiny(family).eval()
    expected = ottava.convert(copy.deepcopy(model), exclude=[name])
    if converted_first:
        ottava.convert(model)
    make_foreign(model.get_submodule(name), weight)
    if not converted_first:
        ottava.convert(model)
    inputs = batch(model)
    with torch.no_grad():
        assert_identical(model(**inputs).logits, expected(**inputs).logits)
    assert row(model, name).recipe is None
    assert "Doubled" in row(model, name).note


def test_a_grouped_layer_says_what_it_cannot_multiply(device):
    layer = ottava.experts.GroupedLinear(1, 8, 8, device)
    make_foreign(layer)
    with pytest.raises(TypeError, match="GroupedLinear cannot multiply by .*Doubled"):
        layer(torch.ones(2, 8, device=device), torch.tensor([2]))
