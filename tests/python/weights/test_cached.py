import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ottava


def twins(device, recipe="tensorwise"):
    plain = nn.Sequential(nn.Linear(40, 50), nn.GELU(), nn.Linear(50, 24)).to(device)
    cached = ottava.convert(copy.deepcopy(plain), recipe, weights="cached")
    return ottava.convert(plain, recipe), cached


def reuse(model):
    return [(layer.hits, layer.misses) for layer in ottava.summary(model).layers]


def train(model, run, optimizer, steps, micro_batches, device):
    generator = torch.Generator().manual_seed(1)
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            x = torch.randn(9, 40, generator=generator).to(device).requires_grad_()
            run(x).square().sum().backward()
            seen.append(x.grad)
        seen += [p.grad for p in model.parameters()]
        optimizer.step()
    return seen


def assert_same(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_eight_micro_batches_cast_each_layout_once(device, recipe):
    models = twins(device, recipe)
    assert_same(*(train(m, m, torch.optim.AdamW(m.parameters()), 3, 8, device) for m in models))
    assert reuse(models[1]) == [(3 * 2 * 7, 3 * 2)] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_hits_the_cache(device, reentrant):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        forward = lambda x: checkpoint(model, x, use_reentrant=reentrant)  # noqa: E731
        return train(model, forward, optimizer, 2, 2, device)

    plain, cached = twins(device)
    assert_same(run(plain), run(cached))
    assert [misses for _, misses in reuse(cached)] == [4, 4]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_passes_share_the_cache(device, backend):
    def run(model):
        layer = torch.compile(model[0], backend=backend, fullgraph=True)
        optimizer = torch.optim.AdamW(model[0].parameters(), fused=True)
        return train(model[0], layer, optimizer, 2, 3, device)

    torch.compiler.reset()
    plain, cached = twins(device)
    assert_same(run(plain), run(cached))
    assert reuse(cached)[0] == (2 * 2 * 2, 2 * 2)


def test_a_write_between_two_passes_of_one_graph(device):
    @torch.no_grad()
    def passes(model, x):
        before = model(x)
        model[0].weight.mul_(3)
        after = model(x)
        model[0].weight[2:5].add_(1)
        return before, after

    plain, cached = twins(device)
    x = torch.randn(5, 40, device=device)
    compiled = torch.compile(passes, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_same(passes(plain, x), compiled(cached, x))
        assert torch.equal(plain(x), cached(x))


def test_views_share_the_cache(device):
    layer = ottava.convert(nn.Linear(32, 32, device=device), weights="cached")
    x = torch.randn(4, 32, device=device)
    for view in (layer.weight, layer.weight.detach(), layer.weight.data, layer.weight.t().t()):
        torch.func.functional_call(layer, {"weight": view}, (x,))
    assert reuse(layer) == [(3, 1)]


def test_state_dict_values_write_through_for_as_long_as_they_live(device):
    plain, cached = twins(device)
    x = torch.randn(5, 40, device=device)
    rows = [model.state_dict()["0.weight"][3:9].data for model in (plain, cached)]
    assert type(rows[1]) is torch.Tensor
    for _ in range(2):
        assert torch.equal(plain(x), cached(x))
        torch._foreach_mul_(rows, 2)
    assert "shares its memory" in ottava.summary(cached).layers[0].note
    del rows
    for _ in range(3):
        assert torch.equal(plain(x), cached(x))
    assert reuse(cached)[0] == (2, 3)


def test_summary_counts_the_forms_and_another_mode_frees_them(device):
    layer = ottava.convert(nn.Linear(64, 64, False, device), weights="cached")
    held = [ottava.summary(layer).layers[0].bytes]
    x = torch.randn(2, 64, device=device, requires_grad=True)
    y = layer(x)
    held.append(ottava.summary(layer).layers[0].bytes)
    y.sum().backward()
    held.append(ottava.summary(layer).layers[0].bytes)
    assert "misses" in str(ottava.summary(layer))
    held.append(ottava.summary(ottava.convert(layer, weights="plain")).layers[0].bytes)
    assert held == [4 * 4096, 5 * 4096 + 4, 6 * 4096 + 8, 4 * 4096]
    assert type(layer.weight) is nn.Parameter
