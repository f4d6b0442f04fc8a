"""check leaves compiled graphs running, and still names their layers."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import ottava
from ottava.experts import Experts
from ottava.fused import GatedMLP
from ottava.weights import MODES
from reference import assert_identical

LAYERS = ("first", "conv", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "experts")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(32, 32)
        self.conv = Conv1D(32, 32)
        self.mlp = GatedMLP(32, 48, norm=nn.RMSNorm(32))
        self.experts = Experts(3, 32, 16)

    def forward(self, x):
        x = x + self.conv(self.first(x).tanh() * 1.7 + 0.3)
        x = x + self.mlp(x)
        shares, choices = x[:, :3].softmax(1).topk(2)
        return x + self.experts(x, choices, shares)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def blocks(device="cpu", recipe="tensorwise", weights="plain", dtype=torch.float32):
    model = nn.Sequential(Block(), Block())
    model[1].mlp.up_proj.weight.data[3, 5] = 1e4
    return ottava.convert(model.to(device, dtype), recipe, weights=weights)


def compile_each(model, backend):
    for i, block in enumerate(model):
        model[i] = torch.compile(block, backend=backend, fullgraph=True)
    return model


def train(model, steps=2):
    weight = next(model.parameters())
    x = torch.randn(20, 32, generator=torch.Generator().manual_seed(1))
    x = x.to(weight.device, weight.dtype).requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    results = []
    for _ in range(steps):
        optimizer.zero_grad()
        y = model(x)
        y.backward(x.detach())
        optimizer.step()
        results += [y, *(parameter.grad for parameter in model.parameters())]
    return results


def checked_training(model):
    with ottava.check(model, "bf16") as checked:
        return train(model), checked.report()


def counts(report):
    assert (report.unseen_layers, report.unchecked_calls) == ((), 0)
    return {(row.layer, row.product): (row.calls, row.partial_calls) for row in report.products}


@pytest.mark.parametrize(
    ("weights", "name"), list(zip(MODES, ("delayed", "tensorwise", "rowwise"), strict=True))
)
def test_one_graph_serves_two_blocks_and_reports_as_eager_mode_does(device, weights, name):
    eager = blocks(device, name, weights)
    backend = CompileCounterWithBackend("aot_eager")
    model, twin = (compile_each(copy.deepcopy(eager), backend) for _ in range(2))
    expected = train(twin)
    with torch.compiler.set_stance("fail_on_recompile"):
        results, report = checked_training(model)
    assert backend.frame_count == 1
    assert_identical(results, expected)

    assert counts(report) == {
        (f"{i}.{layer}", product): (4 if layer == "experts" else 2, 0)
        for i in range(2)
        for layer in LAYERS
        for product in ("output", "grad_input", "grad_weight")
    }
    assert report.as_dict() == checked_training(eager)[1].as_dict()
    weights = [row for row in report.operands if row.operand == "weight"]
    assert max(weights, key=lambda row: row.underflow).layer == "1.mlp.up_proj"


def test_inductor_keeps_its_own_rounding(device):
    eager = blocks(device, weights="cached", dtype=torch.bfloat16)
    model, twin = (compile_each(copy.deepcopy(eager), "inductor") for _ in range(2))
    expected = train(twin)
    with torch.compiler.set_stance("fail_on_recompile"):
        results, report = checked_training(model)
    assert_identical(results, expected)
    eager_results, eager_report = checked_training(eager)
    assert not torch.equal(results[0], eager_results[0])
    assert counts(report) == counts(eager_report)


def test_what_is_compiled_inside_the_block_is_checked_and_serves_outside_it(device):
    model = ottava.convert(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(device))
    model[0].requires_grad_(False)
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    x = torch.randn(9, 32, device=device)
    with ottava.check(model) as checked:
        compiled(x).sum().backward()
    assert set(counts(checked.report())) == {("0", "output"), ("1", "output"), ("1", "grad_weight")}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x * torch.nan).isnan().all()


@pytest.mark.parametrize(("after", "layer", "product"), [(1, 1, "output"), (5, 0, "grad_weight")])
def test_a_fault_in_a_shared_graph_names_its_block(plant, after, layer, product):
    model = compile_each(nn.Sequential(ottava.Linear(32, 32), ottava.Linear(32, 32)), "aot_eager")
    train(model)
    plant("wrong product", after)
    with ottava.check(model), pytest.raises(ottava.CheckError, match=f"layer {layer},.*{product}"):
        train(model)


def test_backward_is_followed_through_hooks_that_copy_what_a_graph_saved(device):
    model = compile_each(blocks(device), "aot_eager")
    twin = compile_each(blocks(device), "aot_eager")
    twin.load_state_dict(model.state_dict())
    expected, expected_report = checked_training(twin)
    with (
        torch.autograd.graph.save_on_cpu(pin_memory=True),  # copies on a CPU too
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        results, report = checked_training(model)
        train(model)  # the hooks outlast the block
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert_identical(results, expected)
    assert counts(report) == counts(expected_report)
    assert report.as_dict() == expected_report.as_dict()


def test_compiled_autograd_runs_and_is_checked(device):
    model = compile_each(blocks(device), "aot_eager")
    expected = checked_training(blocks(device))[1]
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert counts(checked_training(model)[1]) == counts(expected)


def test_capturing_a_cuda_graph_is_refused(monkeypatch):
    layer = ottava.Linear(32, 32)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph cannot capture"), ottava.check(layer):
        layer(torch.randn(3, 32))
