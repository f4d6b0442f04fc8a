"""A cached or packed weight is the same Parameter, and an ordinary tensor to its readers."""

import copy
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ottava
from ottava.nn.functional import linear
from ottava.weights import backward_operand, forward_operand, hold, mode_of
from reference import assert_identical, error, is_saved_as_plain_tensors, passes


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def test_the_parameter_keeps_its_identity_hooks_attributes_and_gradient(device, mode):
    layer = nn.Linear(16, 8, device=device)
    weight, calls = layer.weight, []
    weight.note, reference = "kept", weakref.ref(weight)
    weight.register_hook(lambda _: calls.append("hook"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("post"))
    weight.grad = gradient = torch.ones_like(weight)
    for step in (mode, "packed", "cached", "plain", mode):
        ottava.convert(layer, weights=step).to(device)
        layer(torch.zeros(2, 16, device=device)).sum().backward()
        assert layer.weight is weight is reference()
        assert isinstance(weight, nn.Parameter)
        assert (mode_of(weight), weight.note) == (step, "kept")
        assert torch.equal(weight.grad, gradient)
    assert calls == ["hook", "post"] * 5


def test_a_graph_from_before_a_change_of_mode_is_refused(device, mode):
    layer = nn.Linear(16, 8, device=device)
    y = layer(torch.randn(2, 16, device=device))
    ottava.convert(layer, weights=mode)
    with pytest.raises(RuntimeError, match="changed its mode"):
        y.sum().backward()


def test_tied_weights_train_move_save_and_load(device, mode):
    plain = ottava.convert(Tied().to(device), "rowwise")
    model = ottava.convert(copy.deepcopy(plain), "rowwise", weights=mode)
    state = model.state_dict()
    assert is_saved_as_plain_tensors(state)
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
    plain.load_state_dict(state)
    tokens = torch.arange(20, device=device)
    torch.compiler.reset()
    for run in (plain, torch.compile(model, backend="aot_eager", fullgraph=True)):
        run(tokens).square().sum().backward()
    assert_identical(model.head.weight.grad, plain.head.weight.grad)
    model.head.weight.note = "kept"
    model.bfloat16()
    assert model.head.weight.note == "kept"
    assert model.head.weight is model.embedding.weight
    assert (mode_of(model.head.weight), model(tokens).dtype) == (mode, torch.bfloat16)
    assert model.head.weight.grad.dtype == torch.bfloat16


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_equal_and_independent(device, mode, clone, frozen):
    model = ottava.convert(Tied().to(device).requires_grad_(not frozen), "mxfp8", weights=mode)
    other = clone(model)
    tokens = torch.arange(20, device=device)
    before = model(tokens)
    assert torch.equal(other(tokens), before)
    assert other.head.weight is other.embedding.weight
    assert ottava.summary(other).layers[0].bytes == ottava.summary(model).layers[0].bytes
    assert other.head.weight.requires_grad != frozen
    assert is_saved_as_plain_tensors(other.state_dict())
    nn.init.zeros_(other.bfloat16().head.weight)
    assert torch.equal(model(tokens), before)


def test_state_dicts_are_ordinary(device, mode):
    model = ottava.convert(nn.Linear(20, 12, device=device), weights=mode)
    stranger = nn.Linear(20, 12, device=device)
    stranger.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(stranger.weight, model.weight)
    assert model.state_dict(keep_vars=True)["weight"] is model.weight
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(nn.Linear(21, 12).state_dict())


def test_tied_weights_stay_tied_when_they_are_assigned(device, mode):
    model = ottava.convert(Tied().to(device), weights=mode)
    for state in (copy.deepcopy(model.state_dict()), model.state_dict()):
        model.load_state_dict(state, assign=True)
        model.embedding.weight.data.add_(1)
        assert torch.equal(model.head.weight, model.embedding.weight)
        assert mode_of(model.head.weight) == mode


@pytest.mark.parametrize("how", ["to_empty", "assign"])
def test_a_model_converted_on_meta_is_materialised(device, mode, how):
    source = ottava.convert(nn.Linear(20, 12, device=device), weights=mode)
    model = ottava.convert(nn.Linear(20, 12, device="meta"), weights=mode)
    if how == "to_empty":
        model.to_empty(device=device)
    model.load_state_dict(source.state_dict(), assign=how == "assign")
    x = torch.randn(3, 20, device=device)
    assert mode_of(model.weight) == mode
    assert torch.equal(model.to(device)(x), source(x))


def test_readers_see_the_values(device, mode):
    layer = ottava.convert(nn.Linear(20, 12, device=device), weights=mode)
    weight, values = layer.weight, layer.state_dict()["weight"].to(device, copy=True)
    for read in (
        lambda w: w.norm(),
        lambda w: w.t()[3:, 1],
        lambda w: torch.cat([w, w]) @ w.T,
        lambda w: w.double(),
        lambda w: w.as_subclass(torch.Tensor) + 1,
        lambda w: w.expand(2, 12, 20).flip(1),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: pickle.loads(pickle.dumps(w.detach())),
        lambda w: ottava.quantize(w).codes,
    ):
        assert torch.equal(read(weight), read(values))
    assert type(torch.zeros_like(weight)) is type(weight.data.clone()) is torch.Tensor
    assert mode in repr(weight)


@pytest.mark.parametrize(
    "reach",
    [
        lambda w: w.data_ptr(),
        lambda w: w.untyped_storage().data_ptr(),
        lambda w: torch.from_dlpack(w.detach()),
        lambda w: torch.utils.dlpack.to_dlpack(w.detach()),
        lambda w: w.share_memory_(),
        lambda w: setattr(torch.zeros_like(w), "data", w.data),
        lambda w: w.detach().cpu().numpy().fill(0),
        lambda w: w.detach().t_(),
        lambda w: w.detach().set_(torch.zeros_like(w)),
        lambda w: torch.zeros_like(w).set_(w.detach()).sum(),
    ],
)
def test_raw_memory_is_refused(device, mode, reach):
    with pytest.raises((RuntimeError, ValueError)):
        reach(ottava.convert(nn.Linear(8, 4, device=device), weights=mode).weight)


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_changes_nothing(device, mode, compiled):
    layer = ottava.convert(nn.Linear(40, 24, device=device), "mxfp8", weights=mode)
    x, dy = torch.randn(5, 40, device=device), torch.randn(5, 24, device=device)
    expected = passes(layer, x, dy)

    def run(x):
        return checkpoint(layer, x, use_reentrant=False)

    torch.compiler.reset()
    y = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(
        x.requires_grad_()
    )
    assert_identical((y, *torch.autograd.grad(y, (x, *layer.parameters()), dy)), expected)


def test_layers_and_lengths_share_their_compilations(device, mode):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    for tokens in (2, 5, 17, 33, 40):
        layer = ottava.convert(nn.Linear(16, 8, device=device), weights=mode)
        x, dy = torch.randn(tokens, 16, device=device), torch.randn(tokens, 8, device=device)
        compiled = torch.compile(layer, backend=counter, fullgraph=True)
        assert_identical(passes(compiled, x, dy), passes(layer, x, dy))
    assert counter.frame_count <= 2


def test_a_transposed_weight_matches_a_linear_one(device, mode, recipe):
    layer = ottava.convert(nn.Linear(40, 24, False, device, torch.bfloat16), recipe, weights=mode)
    weight = nn.Parameter(layer.weight.detach().t().contiguous().clone())
    hold(weight, mode, layer.recipe, transposed=True)
    x = torch.randn(5, 40, device=device, requires_grad=True)
    dy = torch.randn(5, 24, device=device)
    y = linear(x, weight, None, layer.recipe, layer.scale_state, transposed=True)
    dx, dw = torch.autograd.grad(y, (x, weight), dy)
    for actual, expected in zip((y, dx, dw.t()), passes(layer, x, dy), strict=True):
        assert error(actual, expected) < 1e-4


def test_stacked_weights_are_one_matrix(device, mode):
    recipe = ottava.Recipe.named("blockwise")
    stacked = nn.Parameter(torch.randn(3, 50, 40, device=device))
    flat = nn.Parameter(stacked.detach().flatten(0, 1).clone())
    for weight in (stacked, flat):
        hold(weight, mode, recipe)
    for operand in (forward_operand, backward_operand):
        assert_identical(operand(stacked, recipe.text), operand(flat, recipe.text))
    assert torch.equal(stacked[1], flat[50:100])


def test_excluding_a_layer_later_makes_its_weight_plain(device, mode):
    model = ottava.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device), weights=mode)
    ottava.convert(model, weights=mode, exclude="1")
    assert [mode_of(layer.weight) for layer in model] == [mode, "plain"]


def test_what_cannot_be_held_is_refused_before_any_change(mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.utils.spectral_norm(nn.Linear(8, 8)))
    with pytest.raises(ValueError, match="needs an ordinary Parameter"):
        ottava.convert(model, weights=mode)
    with pytest.raises(ValueError, match="casts the weight"):
        ottava.convert(model[0], ottava.Recipe(weight=None), weights=mode)
    with pytest.raises(ValueError, match="weights must be one of"):
        ottava.convert(model[0], weights="fp8")
    assert type(model[0]) is nn.Linear
