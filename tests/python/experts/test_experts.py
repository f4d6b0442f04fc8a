import copy
import pickle
from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ottava
from ottava.experts import Experts, GroupedLinear, layers
from ottava.experts.functional import grouped_linear
from ottava.experts.routing import Routing
from ottava.weights import MODES
from reference import assert_identical, error

FP8_ERROR = 0.13  # of two layers in a row, with E5M2 gradients


def routed(device, dtype=torch.float32, hidden=32):
    """64 tokens with two choices each, which give four experts 0, 1, 33 and 94 tokens."""
    choices = torch.arange(4).repeat_interleave(torch.tensor([0, 1, 33, 94]))
    choices = choices[torch.randperm(128)].view(64, 2).to(device)
    x, dy = torch.randn(2, 64, hidden, device=device, dtype=dtype)
    return x, choices, torch.rand(64, 2, device=device), dy


def passes(module, x, choices, weights, dy, run=None):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = (module if run is None else run)(x, choices, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *module.parameters()), dy)


def token_by_token(experts, x, choices, weights):
    gate, up = torch.einsum("tkoi,ti->tko", experts.gate_up_proj[choices], x).chunk(2, -1)
    outputs = torch.einsum("tkoi,tki->tko", experts.down_proj[choices], experts.act_fn(gate) * up)
    return torch.einsum("tko,tk->to", outputs, weights)


def assert_near(actual, expected, tolerance):
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert error(result, wanted) < tolerance


@pytest.mark.parametrize("activation", [F.silu, torch.sigmoid])
def test_experts_that_get_0_1_33_and_94_tokens(recipe, activation, device):
    experts = Experts(4, 32, 48, activation, device, recipe=recipe)
    data = routed(device)
    actual = passes(experts, *data)
    exact = passes(experts, *data, run=lambda *inputs: token_by_token(experts, *inputs))
    assert_near(actual, exact, FP8_ERROR)
    for gradient, wanted in zip(actual[3:], exact[3:], strict=True):
        assert not gradient[0].any()
        assert_near(gradient[1:], wanted[1:], 1.5 * FP8_ERROR)  # one token's errors do not average


@pytest.mark.parametrize("alignment", [16, 128])
def test_padding_changes_no_result(alignment, device, monkeypatch):
    experts, data = Experts(4, 32, 48, device=device), routed(device)
    expected = passes(experts, *data)
    monkeypatch.setattr(layers, "plan", lambda *_: (False, alignment))
    assert_near(passes(experts, *data), expected, 1e-6 if device.type == "cpu" else 2e-3)


@pytest.fixture
def hopper_kernel():
    """PyTorch's grouped kernel for the CPU: its own argument checks, then its arithmetic."""
    calls = []

    def product(a, b, scale_a, scale_b, offs, bias, scale_result, out_dtype=None, fast=False):
        metas = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for t in (a, b, scale_a, scale_b, offs)
        )
        out = torch.full_like(
            torch._scaled_grouped_mm(*metas, out_dtype=out_dtype), torch.nan, device="cpu"
        )
        assert all(
            n % 16 == 0
            for n in (a.data_ptr(), b.data_ptr(), *b.shape[-2:], b.stride(0) if b.ndim == 3 else 0)
        )
        for group, (start, end) in enumerate(zip([0, *offs.tolist()], offs.tolist(), strict=False)):
            if b.ndim == 3:
                scales = scale_a[start:end, None] * scale_b[group]
                out[start:end] = a[start:end].float() @ b[group].float() * scales
            else:
                assert end > start
                assert (end - start) % 16 == 0
                scales = scale_a.view(len(offs), -1, 1)[group] * scale_b.view(len(offs), -1)[group]
                out[group] = a[:, start:end].float() @ b[start:end].float() * scales
        calls.append(fast)
        return out

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_grouped_mm", product, "CPU")
        yield calls


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "recipe", ["rowwise", ottava.Recipe(grad_output=ottava.Cast())], ids=["rows", "whole"]
)
def test_the_single_launch_equals_the_loop(recipe, dtype, transposed, mode, hopper_kernel):
    layer = GroupedLinear(4, *((48, 32) if transposed else (32, 48)), dtype=dtype)
    layer.is_transposed = transposed
    ottava.convert(layer, recipe, weights=mode)
    data = *routed("cpu", dtype)[:3], torch.randn(64, 48, dtype=torch.bfloat16)

    def run(single_launch, x, choices, weights):
        routing = Routing(choices, 4, single_launch, 16)
        with torch.autocast("cpu", torch.bfloat16):
            rows = grouped_linear(layer, 0, routing.dispatch(x), routing.groups)
        assert rows.isfinite().all()
        return routing.combine(rows, weights)

    assert_near(*(passes(layer, *data, partial(run, single)) for single in (True, False)), 2**-7)
    assert hopper_kernel == [True, False, False]  # fast accumulation in forward alone


def test_the_single_launch_in_inference(hopper_kernel, monkeypatch):
    experts = Experts(4, 32, 48, dtype=torch.bfloat16, recipe="rowwise").eval()
    inputs = [tensor[:3] for tensor in routed("cpu", torch.bfloat16)[:3]]
    with torch.inference_mode():
        expected = experts(*inputs)
        monkeypatch.setattr(layers, "plan", lambda *_: (True, 1))
        assert error(experts(*inputs), expected) < 2**-7
    assert len(hopper_kernel) == 2


def test_cached_weights_equal_plain_ones(recipe, device):
    plain, data = Experts(4, 32, 48, device=device, recipe=recipe), routed(device)
    cached = ottava.convert(copy.deepcopy(plain), recipe, weights="cached")
    for _ in range(2):
        assert_identical(passes(cached, *data), passes(plain, *data))
    assert ottava.summary(cached).layers[0].hits == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(recipe, reentrant, device):
    experts = Experts(4, 32, 48, device=device, recipe=recipe)
    x, choices, weights, dy = routed(device)
    expected = passes(experts, x, choices, weights, dy)[3:]
    checkpoint(experts, x.requires_grad_(), choices, weights, use_reentrant=reentrant).backward(dy)
    assert_identical(tuple(p.grad for p in experts.parameters()), expected)


def test_each_projection_has_its_own_history(device):
    experts = Experts(4, 32, 48, device=device, recipe="delayed")
    x, choices, weights, dy = routed(device)
    experts(x, choices, weights).backward(dy)
    torch.optim.SGD(experts.parameters(), lr=0).step()
    up_input, _, up_gradient, down_input, _, down_gradient = experts.scale_state[:, 1]
    assert up_input == x.abs().max()
    assert down_gradient == (dy.unsqueeze(1) * weights.unsqueeze(2)).abs().max()
    assert 0 < down_input != up_input
    assert 0 < up_gradient != down_gradient
    assert_identical(pickle.loads(pickle.dumps(experts)).state_dict(), experts.state_dict())


@pytest.mark.parametrize(
    ("recipe", "mode"), [("delayed", "plain"), *(("rowwise", m) for m in MODES[1:])]
)
def test_compiles_whole_for_any_routing(recipe, mode, device):
    torch.compiler.reset()
    experts = ottava.convert(Experts(4, 32, 48, device=device), recipe, weights=mode)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(64, "default"), (37, "fail_on_recompile")]:
        data = [tensor[:tokens].clone() for tensor in routed(device)]
        with torch.compiler.set_stance(stance):
            assert_identical(passes(experts, *data, run=compiled), passes(experts, *data))


@pytest.mark.parametrize("single_launch", [False, True])
def test_check_sees_each_experts_products(single_launch, hopper_kernel, monkeypatch):
    monkeypatch.setattr(layers, "plan", lambda *_: (single_launch, 16))
    experts = Experts(4, 32, 48, dtype=torch.bfloat16, recipe="rowwise")
    with ottava.check(experts) as session:
        passes(experts, *routed("cpu", torch.bfloat16))
    assert [row.calls for row in session.report().products] == [8 if single_launch else 6] * 3
    assert max(row.relative_error for row in session.report().products) < 2**-8


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_gradients(strict, device):
    experts, data = Experts(4, 32, 48, F.relu, device, recipe="delayed"), routed(device)
    exported = torch.export.export(experts, data[:3], strict=strict).module()
    results = [
        torch.autograd.grad(module(*data[:3]), (module.gate_up_proj, module.down_proj), data[3])
        for module in (exported, experts)
    ]
    assert_identical(*results)


@pytest.mark.parametrize("activation", [F.silu, torch.nn.SiLU(), torch.nn.GELU("tanh")])
def test_the_gate_kernel_keeps_the_meaning_and_saves_less(activation, device):
    def run(act_fn):
        torch.manual_seed(0)
        recipe = ottava.Recipe(None, ottava.Cast(), None)  # no rounding hides a difference
        experts, sizes = Experts(4, 32, 50, act_fn, device, recipe=recipe), []
        with saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            return passes(experts, *routed(device)), sum(sizes)

    (fused, few), (unfused, many) = run(activation), run(partial(activation))
    assert_near(fused, unfused, 1e-5)
    assert few <= many - 128 * 50


def test_a_hook_on_the_activation_runs(device):
    experts, seen = Experts(4, 32, 48, torch.nn.SiLU(), device), []
    experts.act_fn.register_forward_hook(lambda _, args, output: seen.append(output.shape[1]))
    experts(*routed(device)[:3])
    assert seen == [48]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_out_small_experts(recipe, dtype):
    experts, data = Experts(4, 32, 48, dtype=dtype, recipe=recipe), routed("cpu", dtype)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(passes(experts, *data))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


def test_excluded_experts_run_in_high_precision(device):
    torch.compiler.reset()
    model = torch.nn.Sequential(Experts(4, 32, 48, device=device))
    ottava.convert(ottava.convert(model, weights="cached"), exclude=["0"])
    experts, inputs = pickle.loads(pickle.dumps(model))[0], routed(device)
    expected = passes(experts, *inputs, run=partial(token_by_token, experts))
    for run in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager")):
        assert_near(passes(experts, *inputs, run=run), expected, 1e-5)
    assert [(row.recipe, row.note) for row in ottava.summary(experts).layers] == [
        (None, "excluded")
    ]


def test_no_tokens(recipe, device):
    experts = Experts(4, 32, 48, device=device, recipe=recipe)
    y, *_, gradient = passes(experts, *(tensor[:0] for tensor in routed(device)))
    assert y.shape == (0, 32)
    assert_identical(gradient, torch.zeros_like(experts.down_proj))


def test_the_meta_device():
    y, *_, gradient = passes(Experts(4, 32, 48, device="meta"), *routed("meta"))
    assert (y.shape, gradient.shape) == ((64, 32), (4, 32, 48))


def test_bad_routing():
    experts = Experts(4, 32, 48)
    x, choices, weights, _ = routed("cpu")
    with pytest.raises(ValueError, match=r"not \(63, 32\), \(64, 2\), \(64, 2\)"):
        experts(x[1:], choices, weights)
    with pytest.raises(TypeError, match="must hold integers"):
        experts(x, weights, choices)
    for shift in (1, -2):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            experts(x, choices + shift, weights)
