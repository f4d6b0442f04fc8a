"""No write to a cached or packed weight is lost, and none leaves its FP8 forms stale."""

import copy
import io
import random

import pytest
import torch
from torch import nn

import ottava
from reference import assert_identical, error, passes

SHAPE = 24, 40


def step_with(optimizer, **options):
    def write(layer, t):
        layer.weight.grad = t.clone()
        optimizer([layer.weight], lr=0.05, **options).step()

    return write


def assign_data(layer, t):
    layer.weight.data = t.clone()


def add_to_data(layer, t):
    layer.weight.data += t


def set_rows(layer, t):
    layer.weight[[1, 5]] = t[:2]


def save_and_load(layer, t):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    layer.weight.add_(t)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@torch.compile(backend="aot_eager", fullgraph=True)
def compiled_write(weight, t):
    weight.mul_(0.5).add_(t)


WRITES = {
    "sgd": step_with(torch.optim.SGD),
    "adamw": step_with(torch.optim.AdamW, foreach=False),
    "adamw foreach": step_with(torch.optim.AdamW, foreach=True),
    "adamw fused": step_with(torch.optim.AdamW, fused=True),
    "our adamw": step_with(ottava.optim.AdamW),
    "data =": assign_data,
    "data +=": add_to_data,
    "data.copy_": lambda layer, t: layer.weight.data.copy_(t),
    "copy.copy": lambda layer, t: copy.copy(layer.weight).add_(t),
    "state_dict": lambda layer, t: layer.state_dict()["weight"].add_(t),
    "slice": lambda layer, t: layer.weight[3:9, ::2].add_(t[3:9, ::2]),
    "transpose": lambda layer, t: layer.weight.t()[7].zero_(),
    "chunk": lambda layer, t: layer.weight.detach().chunk(2)[1].mul_(-3),
    "flat": lambda layer, t: layer.weight.view(-1)[5:50].fill_(0.25),
    "index": set_rows,
    "out=": lambda layer, t: torch.add(t, layer.weight, out=layer.weight),
    "init": lambda layer, t: nn.init.eye_(layer.weight),
    "vector": lambda layer, t: nn.utils.vector_to_parameters(t.flatten().clone(), [layer.weight]),
    "load": lambda layer, t: layer.load_state_dict({"weight": t}),
    "assign": lambda layer, t: layer.load_state_dict({"weight": t.clone()}, assign=True),
    "save and load": save_and_load,
    "compiled": lambda layer, t: compiled_write(layer.weight, t),
}


def fresh(layer, recipe, mode):
    other = ottava.convert(
        nn.Linear(*SHAPE[::-1], False, layer.weight.device), recipe, weights=mode
    )
    other.load_state_dict(copy.deepcopy(layer.state_dict()))
    return other


def check_passes(layer, recipe, mode):
    x, dy = (torch.randn(5, size, device=layer.weight.device) for size in SHAPE[::-1])
    actual = passes(layer, x, dy)  # first, since making the copy also lends the values
    assert_identical(actual, passes(fresh(layer, recipe, mode), x, dy))


@pytest.mark.parametrize("write", WRITES)
def test_each_write_reaches_the_next_passes(device, mode, write):
    layer = ottava.convert(nn.Linear(*SHAPE[::-1], False, device), weights=mode)
    x, dy = (torch.randn(5, size, device=device) for size in SHAPE[::-1])
    passes(layer, x, dy)
    with torch.no_grad():
        WRITES[write](layer, torch.randn(SHAPE, device=device))
    check_passes(layer, "tensorwise", mode)


@pytest.mark.parametrize("seed", range(4))
def test_random_sequences_match_an_ordinary_twin(device, mode, seed):
    choose = random.Random(seed)
    recipe = ["tensorwise", "rowwise", "mxfp8", "blockwise"][seed]
    twin = ottava.convert(nn.Linear(*SHAPE[::-1], False, device), recipe)
    layer = ottava.convert(copy.deepcopy(twin), recipe, weights=mode)
    x, dy = (torch.randn(5, size, device=device) for size in SHAPE[::-1])
    writes = [write for name, write in WRITES.items() if name != "compiled"]
    kept = []
    for _ in range(120):
        action = choose.choice(["write", "write", "pass", "pass", "keep", "forget", "copy"])
        if action == "write":
            write, t = choose.choice(writes), torch.randn(SHAPE, device=device)
            with torch.no_grad():
                write(layer, t)
                write(twin, t)
            if mode == "packed":
                assert error(layer.weight, twin.weight) < 2**-10
                twin.load_state_dict(layer.state_dict())
        elif action == "pass":
            same = twin if mode == "cached" else fresh(twin, recipe, mode)
            assert_identical(passes(layer, x, dy), passes(same, x, dy))
        elif action == "keep" and mode == "cached":
            kept.append([model.state_dict()["weight"] for model in (layer, twin)])
        elif action == "forget" and kept:
            torch._foreach_mul_(kept.pop(choose.randrange(len(kept))), 0.7)
        elif action == "copy":
            layer, twin = copy.deepcopy(layer), copy.deepcopy(twin)


def test_a_tensor_assigned_as_data_stays_an_alias_of_a_cached_weight(device):
    layer = ottava.convert(nn.Linear(*SHAPE[::-1], False, device), weights="cached")
    bucket = torch.randn(2000, device=device)
    layer.weight.data = bucket[40:1000].view(SHAPE)
    x = torch.randn(3, SHAPE[1], device=device)
    before = layer(x)
    bucket *= 2
    assert torch.equal(layer(x), 2 * before)


def test_a_write_between_forward_and_backward_is_refused(device, mode):
    layer = ottava.convert(nn.Linear(8, 8, device=device), weights=mode)
    y = layer(torch.randn(2, 8, device=device, requires_grad=True))
    with torch.no_grad():
        layer.weight[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_writes_and_passes_under_inference_mode(device, mode):
    layer = ottava.convert(nn.Linear(*SHAPE[::-1], False, device), weights=mode)
    with torch.inference_mode():
        x = torch.randn(3, SHAPE[1], device=device)
        before = layer(x)
        layer.weight.reshape(-1).mul_(2)
        assert torch.equal(layer(x), 2 * before)
    check_passes(layer, "tensorwise", mode)
