"""RMSNorm, Projections and GatedMLP, against float64 and against their layers run one by one."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ottava
import reference
from ottava.fused import GatedMLP, Projections, RMSNorm, fusion_notes
from ottava.weights import MODES
from reference import assert_identical, error

WIDTH, HIDDEN = 40, 136
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CUSTOM = {
    "high precision dW": ottava.Recipe(high_precision_weight_grad=True),
    "weight only": ottava.Recipe(None, ottava.Cast(), None),
    "static": ottava.Recipe(ottava.Cast(scale=0.125)),
    "odd blocks": ottava.Recipe(ottava.Cast(block=(3, 7)), grad_output=ottava.Cast(block=(-1, 1))),
    "all delayed": ottava.Recipe(*[ottava.Cast(scale="delayed")] * 3),
}


def make_norm(device, dtype=None, width=WIDTH):
    norm = RMSNorm(width, eps=1e-5, device=device, dtype=dtype)
    nn.init.normal_(norm.weight, 1, 0.3)
    return norm


@pytest.fixture(params=["projections", "norm projections", "mlp", "norm mlp", "norm geglu"])
def make(request, device):
    def make(recipe="tensorwise", dtype=None, bias=True):
        norm = make_norm(device, dtype) if "norm" in request.param else None
        options = {"norm": norm, "recipe": recipe}
        if "projections" in request.param:
            return Projections(WIDTH, (48, 9, 17), bias, device, dtype, **options)
        activation = "gelu_tanh" if "geglu" in request.param else "silu"
        return GatedMLP(WIDTH, HIDDEN, bias, device, dtype, activation=activation, **options)

    return make


def one_by_one(module):
    twin = copy.deepcopy(module)
    layer = next(layer for layer in twin.modules() if isinstance(layer, ottava.Linear))
    layer.register_forward_hook(lambda *_: None)
    return twin


def passes(module, x, call=None, input_grad=True):
    """The output, then the gradients of the input and of every trained parameter."""
    module.zero_grad()
    x = x.detach().requires_grad_(input_grad)
    y = (module if call is None else call)(x)
    y = torch.cat(y, -1) if isinstance(y, tuple) else y
    y.backward(torch.arange(y.numel(), device=y.device).mul(0.7).sin().view(y.shape).to(y.dtype))
    return [y.detach(), *(t.grad for t in (x, *module.parameters()) if t.requires_grad)]


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < tolerance


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (5, 1), (37, 100), (2, 3, 2049), (18, 5000)])
def test_norm_matches_float64(device, dtype, shape):
    norm = make_norm(device, dtype, shape[-1])
    x = torch.randn(shape, device=device, dtype=dtype) * (1 if shape[-1] > 1 else 0.003)
    dy = torch.randn_like(x)
    wide = [t.detach().double().requires_grad_() for t in (x, norm.weight)]
    y = wide[0] * (wide[0].square().mean(-1, keepdim=True) + 1e-5).rsqrt() * wide[1]
    expected = [y, *torch.autograd.grad(y, wide, dy.double())]
    for ours, theirs in zip(reference.passes(norm, x, dy), expected, strict=True):
        assert ours.dtype == dtype
        assert error(ours, theirs) < max(torch.finfo(dtype).eps / 2, 2e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(8,), (4, 8)])
def test_norm_keeps_torchs_defaults(device, dtype, shape):
    x = torch.randn(3, 4, 8, device=device, dtype=dtype) * 1e-3
    ours, theirs = (cls(shape, elementwise_affine=False) for cls in (RMSNorm, nn.RMSNorm))
    assert_close(passes(ours, x), passes(theirs, x), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate_matches_float64_over_its_range(device, activation):
    recipe = ottava.Recipe(None, ottava.Cast(scale=1.0), None)  # exact on these weights
    mlp = GatedMLP(1, 1, True, device, activation=activation, recipe=recipe)
    for layer, weight, bias in ((mlp.gate_proj, 1, 0), (mlp.up_proj, 0, 1), (mlp.down_proj, 1, 0)):
        nn.init.constant_(layer.weight, weight)
        nn.init.constant_(layer.bias, bias)
    extremes = torch.tensor([0, 1e-30, -1e-30, 1e9, -1e9])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes]).to(device)[:, None]
    wide = x.double().requires_grad_()
    y = F.silu(wide) if activation == "silu" else F.gelu(wide, approximate="tanh")
    expected = y, torch.autograd.grad(y.sum(), wide)[0]
    for ours, theirs in zip(reference.passes(mlp, x, torch.ones_like(x)), expected, strict=False):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-6, atol=2e-6)


def test_matches_its_layers_run_one_by_one(make, device, recipe):
    module = make(recipe)
    twin = one_by_one(module)
    for step in range(2):  # the second has a history
        x = torch.randn(3, 50, WIDTH, device=device) * (1 + step / 4)
        # Values that differ in their last bit rarely round to different codes.
        assert_close(passes(module, x), passes(twin, x), 3e-3)
        for each in (module, twin):
            ottava.sync_scales(each)
        torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert set(fusion_notes(module).values()) == {"fused"}
    assert "hook" in next(iter(fusion_notes(twin).values()))


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_recipes(make, device, name):
    module, x = make(CUSTOM[name], bias=False), torch.randn(33, WIDTH, device=device)
    assert_close(passes(module, x), passes(one_by_one(module), x), 3e-3)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("autocast", [False, True])
def test_is_within_fp8_error_of_high_precision(make, device, dtype, autocast):
    module = make("rowwise", None if autocast else dtype)
    plain = ottava.convert(copy.deepcopy(module), exclude="*")
    x = torch.randn(100, WIDTH, device=device, dtype=None if autocast else dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        assert_close(passes(module, x), passes(plain, x), 0.09)


@pytest.mark.parametrize("weights", MODES[1:])
def test_held_weights_follow_training(make, device, recipe, weights):
    module = ottava.convert(make(bias=False), recipe, weights=weights)
    twin = one_by_one(module)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    x = torch.randn(20, WIDTH, device=device)
    passes(module, x)
    optimizer.step()
    twin.load_state_dict(module.state_dict())
    assert_close(passes(module, x), passes(twin, x), 3e-3)


@pytest.mark.parametrize("input_grad", [False, True])
def test_any_one_parameter_trains_alone(make, device, input_grad):
    module, x = make("rowwise"), torch.randn(20, WIDTH, device=device)
    y, dx, *gradients = passes(module, x)
    for parameter, gradient in zip(module.parameters(), gradients, strict=True):
        module.requires_grad_(False)
        parameter.requires_grad_()
        expected = [y, dx, gradient] if input_grad else [y, gradient]
        assert_close(passes(module, x, input_grad=input_grad), expected, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(make, device, recipe, reentrant):
    module, x = make(recipe, torch.bfloat16), torch.randn(20, WIDTH, device=device).bfloat16()
    expected = passes(module, x)
    assert_identical(
        passes(module, x, lambda x: checkpoint(module, x, use_reentrant=reentrant)), expected
    )


def test_modes_agree_and_a_graph_can_be_kept(make, device):
    module, x = make("delayed"), torch.randn(20, WIDTH, device=device, requires_grad=True)
    with torch.inference_mode():
        first = module(x)
    y = module(x)
    assert_identical(y, first)
    loss = sum(part.sum() for part in y)
    once = torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=True)
    assert_identical(torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=True), once)
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_any_layout_gives_the_same_result(make, device):
    module, base = make("rowwise"), torch.randn(WIDTH, 6, 2 * WIDTH, device=device)
    for x in (base[0, 0, ::2], base[:, 0].t(), base[:5, :, 3:43].transpose(0, 1)):
        assert_identical(passes(module, x), passes(module, x.contiguous()))


@pytest.mark.parametrize("shape", [(0, WIDTH), (2, 0, WIDTH), (5, WIDTH)])
def test_empty_and_zero_inputs(make, device, recipe, shape):
    module = make(recipe, bias=False)
    y, dx, *gradients = passes(module, torch.zeros(shape, device=device))
    assert y.shape[:-1] == shape[:-1]
    assert dx.shape == shape
    assert dx.isfinite().all()
    assert not any(tensor.any() for tensor in (y, *gradients))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_input_stays_so_and_leaves_no_trace(make, device, recipe, bad):
    module, x = make(recipe, bias=False), torch.randn(20, WIDTH, device=device)
    clean, spoilt = passes(module, x), x.clone()
    spoilt[3, 7] = bad
    y, _, *gradients = passes(module, spoilt)
    assert not y[3].isfinite().any()
    assert not any(gradient.isfinite().all() for gradient in gradients)
    assert_identical(passes(module, x), clean)


@pytest.mark.parametrize(
    ("recipe", "weights", "backend"),
    [("delayed", "cached", "inductor"), ("rowwise", "plain", "aot_eager")],
)
@pytest.mark.parametrize("cls", [Projections, GatedMLP])
def test_compiles_whole_for_any_length(device, cls, recipe, weights, backend):
    torch.compiler.reset()
    sizes = (16, 24) if cls is Projections else HIDDEN
    module = cls(WIDTH, sizes, cls is GatedMLP, device, norm=make_norm(device))
    twin = copy.deepcopy(ottava.convert(module, recipe, weights=weights))
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in (5, 17, 64, 33, 130):
            x = torch.randn(length, WIDTH, device=device)
            assert_identical(passes(module, x, compiled), passes(twin, x))
            for each in (module, twin):
                ottava.sync_scales(each)
    assert_identical(module.state_dict(), twin.state_dict())


def test_copies_and_meta_tensors(make, device):
    module, x = make("delayed"), torch.randn(7, WIDTH, device=device)
    expected = passes(module, x)
    assert_identical(passes(pickle.loads(pickle.dumps(module)), x), expected)
    on_meta = passes(module.to("meta"), x.to("meta"))
    assert [t.shape for t in on_meta] == [t.shape for t in expected]


def test_another_norm_runs_as_it_is(device):
    mlp = GatedMLP(WIDTH, HIDDEN, device=device, norm=nn.LayerNorm(WIDTH, device=device))
    x = torch.randn(9, WIDTH, device=device) + 3
    assert_close(passes(mlp, x), passes(one_by_one(mlp), x), 3e-3)


def test_bad_arguments_are_named(device):
    with pytest.raises(ValueError, match="activation must be"):
        GatedMLP(4, 4, activation="relu")
    with pytest.raises(ValueError, match="at least one output"):
        Projections(4, ())
    with pytest.raises(
        (ValueError, RuntimeError), match=r"weight for this input must have shape \(8, 5\)"
    ):
        GatedMLP(4, 8, device=device)(torch.ones(2, 5, device=device))
