"""Delayed scaling: which passes move a history, and how it is stored."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import ottava
import reference
from reference import assert_identical

DELAYED = ottava.Recipe.named("delayed")


def network(device, recipe=DELAYED):
    return ottava.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device), recipe)


def backward(model, amax):
    device = next(model.parameters()).device
    model(torch.full((2, 8), float(amax), device=device, requires_grad=True)).sum().backward()


def step(model, parameters=None):
    torch.optim.SGD(parameters or model.parameters(), lr=0).step()


def history(layer, row=0):
    return [amax for amax in layer.state_dict()["fp8_scales_v1"][row, 2:].tolist() if amax]


@pytest.mark.parametrize("reduce", ["max", "most_recent"])
@pytest.mark.parametrize("margin", [0, 2])
def test_steps_equal_the_reference(reduce, margin, device):
    cast = ottava.Cast(scale="delayed")
    recipe = DELAYED.replace(weight=cast, history=3, reduce=reduce, margin=margin)
    layer = ottava.Linear(40, 24, device=device, recipe=recipe)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    formats, amaxes = ["e4m3", "e4m3", "e5m2"], []
    for size in (1, 3, 0.5, 0.2, 0.1, 0.3, 2):
        recent = amaxes[-3 if reduce == "max" else -1 :]
        bases = [max((step[role] for step in recent), default=0) * 2**margin for role in range(3)]
        layer.weight.data.normal_(std=size)
        seen = []
        for _ in range(2):
            x, dy = (size * torch.randn(16, n, device=device) for n in (40, 24))
            seen.append([t.abs().max().item() for t in (x, layer.weight, dy)])
            casts = [
                (
                    format,
                    None,
                    basis / reference.LARGEST[format] if amax <= basis <= 32 * amax else "amax",
                )
                for format, basis, amax in zip(formats, bases, seen[-1], strict=True)
            ]
            expected = reference.layer(x, layer.weight, layer.bias, dy, casts)
            errors = map(reference.error, reference.passes(layer, x, dy), expected)
            assert max(errors) < reference.product_tolerance(x.dtype, device)
        amaxes.append(list(map(max, *seen)))
        optimizer.step()


class Grouped(ottava.experts.GroupedLinear):
    def forward(self, x):
        return super().forward(x, torch.tensor([len(x) // 2, len(x)]))


def grouped_reference(x, weight):
    return torch.cat([rows @ matrix.T for rows, matrix in zip(x.chunk(2), weight, strict=True)])


def gated_reference(x, gate, up, down):
    return (nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


KINDS = {
    "linear": (partial(ottava.Linear, 64, 64, False), nn.functional.linear, 0.07),
    "grouped": (partial(Grouped, 2, 64, 64), grouped_reference, 0.07),
    "gated": (partial(ottava.fused.GatedMLP, 64, 64), gated_reference, 0.12),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [(4, 1), (1, 16), (1e4, 1e6), (1e-6, 1), (1, 1e-12)], ids=str)
def test_values_unlike_the_history_have_the_usual_error(kind, sizes, device):
    make, exact, tolerance = KINDS[kind]
    module = make(device=device, recipe="delayed")
    x, dy = torch.randn(2, 64, 64, device=device)
    reference.passes(module, x, dy)
    ottava.sync_scales(module)
    x, dy = x * sizes[0], dy * sizes[1]
    wide = [t.detach().double().requires_grad_() for t in (x, *module.parameters())]
    y = exact(*wide)
    with torch.no_grad(), ottava.check(module):
        assert reference.error(module(x), y) < tolerance
    with ottava.check(module):
        found = reference.passes(module, x, dy)
    wanted = y, *torch.autograd.grad(y, wide, dy.double())
    usual = reference.passes(ottava.convert(module, "tensorwise"), x, dy)
    for ours, theirs, truth in zip(found, usual, wanted, strict=True):
        assert reference.error(ours, truth) < 1.15 * reference.error(theirs, truth)


def test_a_nan_does_not_hide_that_other_values_saturate(device):
    layer = ottava.Linear(8, 8, device=device, recipe="delayed")
    backward(layer, 1)
    step(layer)
    assert layer(torch.tensor([[100.0] * 8, [torch.nan] * 8], device=device)).isnan().all()


def test_two_optimizers_advance_once_and_frozen_layers_too(device):
    model = network(device)
    model[0].requires_grad_(False)
    for amax in (1, 2):
        backward(model, amax)
        step(model, [model[1].weight])
        assert history(model[0])[0] == amax
        step(model, [model[1].bias])
    assert history(model[0]) == [2, 1]


def test_two_models_do_not_disturb_each_other(device):
    first, second = network(device), network(device)
    backward(second, 5)
    backward(first, 1)
    step(first)
    assert (history(first[0]), history(second[0])) == ([1], [])
    backward(second, 2)
    ottava.sync_scales(second)
    assert history(second[0]) == [5]


@pytest.mark.parametrize("amax", [0, "inf", "nan"])
def test_a_useless_amax_never_enters(amax, device):
    model = network(device)
    for value in (3, amax, 1):
        backward(model, value)
        step(model)
    assert history(model[0]) == [1, 3]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_history(clone, device):
    model = network(device)
    model[0].requires_grad_(False)
    backward(model, 1)
    step(model)
    twin = clone(model)
    backward(twin, 2)
    step(twin, [twin[1].weight])
    assert (history(model[0]), history(twin[0])) == ([1], [2, 1])


@pytest.mark.parametrize("assign", [False, True])
def test_built_on_meta(assign, device):
    source = network(device)
    backward(source, 3)
    step(source)
    with torch.device("meta"):
        model = network("meta")
    if not assign:
        assert history(model.to_empty(device=device)[0]) == []
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    backward(model, 1)
    step(model)
    assert history(model[0]) == [1, 3]


def test_changing_dtype_keeps_the_history_exact(device):
    model = network("cpu")
    backward(model, 1.001)
    step(model)
    before = history(model[0])
    assert history(model.to(device, torch.bfloat16)[0]) == before
    assert not list(model.buffers())


def test_histories_are_optional_on_load(device):
    model = network(device)
    backward(model, 1)
    step(model)
    network(device, "rowwise").load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="history of 4 steps"):
        network(device, DELAYED.replace(history=4)).load_state_dict(model.state_dict())
    model.load_state_dict({"1.bias": model[1].bias}, strict=False)
    assert history(model[0]) == [1]
    model.load_state_dict(network(device, "rowwise").state_dict())
    assert history(model[0]) == []


def test_format_version_1_loads(device):
    layer = ottava.Linear(1, 1, False, device, recipe=DELAYED.replace(history=2))
    scales = torch.tensor([[0.0, 4.0, 2.0, 4.0], [0.0] * 4, [0.0, 1.0, 1.0, 0.0]])
    layer.load_state_dict({"weight": torch.ones(1, 1), "fp8_scales_v1": scales})
    # Under the stored scale, 4 / 448, this input lies between the codes 320 and 352.
    assert layer(torch.tensor([2.9], device=device)).item() == pytest.approx(320 * 4 / 448)


_RUN = """
import sys, torch, ottava, safetensors.torch as st
def run(first, last, folder, device):
    torch.manual_seed(0)
    layers = (ottava.Linear(24, 24, device=device, recipe=name) for name in ottava.RECIPES)
    model = torch.nn.Sequential(*layers)
    if first:
        model.load_state_dict(st.load_file(f"{folder}/{first}"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first, last):
        torch.manual_seed(step)
        model(torch.randn(9, 24, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    st.save_file(model.state_dict(), f"{folder}/{last}")
    return model.state_dict()
if __name__ == "__main__":
    run(10, 20, *sys.argv[1:])
"""


def test_every_recipe_resumes_bit_for_bit_in_a_new_process(tmp_path, device):
    script = {"__name__": "resume"}
    exec(_RUN, script)
    expected = script["run"](0, 20, tmp_path, device)
    script["run"](0, 10, tmp_path, device)
    (tmp_path / "20").unlink()
    subprocess.run([sys.executable, "-c", _RUN, tmp_path, str(device)], check=True)
    assert_identical(safetensors.torch.load_file(tmp_path / "20", str(device)), dict(expected))


def test_a_wholly_frozen_model_advances_with_whatever_trains_through_it(device):
    frozen, other = network(device).requires_grad_(False), network(device)
    other[0].requires_grad_(False)
    prompt = torch.full((2, 8), 3.0, device=device, requires_grad=True)
    frozen(prompt).sum().backward()
    backward(other, 5)
    step(frozen, [prompt])
    assert (history(frozen[0]), history(other[0])) == ([3], [])


def test_steps_that_a_loss_scaler_skips_leave_no_entry(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            y = model(torch.ones(2, 8, device=device))
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert set(history(model[1], row=2)) == {scaler.get_scale()}
