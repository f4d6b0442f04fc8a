"""The layer under torch.func, forward-mode derivatives, torch.export and nested tensors."""

import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import ottava
from ottava.tools.train.settings import Settings
from ottava.tools.train.trainer import Trainer
from reference import assert_identical, error, passes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_forward_mode_is_refused_and_never_zero(mode, device):
    layer, x = ottava.Linear(8, 4, device=device), torch.ones(2, 8, device=device)
    with mode(), pytest.raises(RuntimeError, match="cannot transform an FP8 layer"):
        torch.func.jvp(layer, (x,), (x,))
    with mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        layer(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_an_exported_program_keeps_its_gradients(recipe, strict, device):
    model = ottava.convert(nn.Sequential(nn.Linear(8, 40), nn.Linear(40, 4)).to(device), recipe)
    x, dy = torch.randn(9, 8, device=device), torch.randn(9, 4, device=device)
    tokens = ({0: torch.export.Dim("tokens")},)
    file = io.BytesIO()
    program = torch.export.export(model, (x[:5],), dynamic_shapes=tokens, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    assert_identical(passes(torch.export.load(file).module(), x, dy), passes(model, x, dy))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_rows_are_one_matrix(layout, device):
    layer, x = ottava.Linear(8, 4, device=device), torch.randn(7, 8, device=device)
    nested = torch.nested.as_nested_tensor(list(x.split([2, 0, 5])), layout=layout)
    actual, expected = torch.cat(layer(nested).unbind()), layer(x)
    assert_identical(actual, expected)
    gradients = (torch.autograd.grad(y.square().sum(), layer.weight) for y in (actual, expected))
    assert_identical(*gradients)


def test_an_encoder_with_a_hook_evaluates_padded_batches(device):
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
    encoder = nn.TransformerEncoder(block, 2).eval()
    encoder.layers[1].linear2.register_forward_hook(lambda *_: None)
    x = torch.randn(2, 5, 16, device=device)
    padding = torch.arange(10, device=device).view(2, 5) > 7
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        assert 0 < error(ottava.convert(encoder)(x, src_key_padding_mask=padding), expected) < 0.05


def test_a_fused_model_exports_with_every_gradient(device):
    model = Trainer(Settings(width=32, layers=1), device).model
    tokens = torch.randint(256, (2, 8), device=device)
    exported = torch.export.export(model, (tokens,)).module()
    exported(tokens).sum().backward()
    assert all(parameter.grad is not None for parameter in exported.parameters())


def test_symbolic_tracing_is_refused_after_convert_and_works_before(recipe, device):
    model, x = nn.Sequential(nn.Linear(8, 4)).to(device), torch.randn(3, 8, device=device)
    traced = ottava.convert(torch.fx.symbolic_trace(model), recipe)
    assert_identical(traced(x), model(x))
    with pytest.raises(TypeError, match="trace the model before"):
        torch.fx.symbolic_trace(model)
