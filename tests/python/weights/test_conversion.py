"""Converting again, or at an awkward time, loses nothing; and torch stays as it was."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ottava
from ottava.weights import mode_of, modes
from reference import assert_identical, is_saved_as_plain_tensors


def network(device):
    return nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 16)).to(device)


def sizes(model):
    return [layer.bytes for layer in ottava.summary(model).layers]


def test_a_second_convert_keeps_the_mode_and_every_bit(device, mode):
    model = ottava.convert(network(device), weights=mode).bfloat16()
    model[0].requires_grad_(False)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert_identical(ottava.convert(model).state_dict(), before)
    assert [mode_of(layer.weight) for layer in model] == [mode, mode]
    ottava.convert(model, exclude="1")
    assert [mode_of(layer.weight) for layer in model] == [mode, "plain"]
    with pytest.raises(ValueError, match="casts the weight"):
        ottava.convert(model, ottava.Recipe(weight=None))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_follows_its_layers_recipe(device, mode, frozen):
    layer = nn.Linear(64, 48, device=device).requires_grad_(not frozen)
    ottava.convert(layer, weights=mode).recipe = "mxfp8"
    assert layer.weight.fp8_operand(layer.recipe.on(device).text, False) is not None
    if mode == "packed":
        assert sizes(layer)[0] // (64 * 48) == (1 if frozen else 2)
    with pytest.raises(ValueError, match="casts the weight"):
        layer.recipe = ottava.Recipe(weight=None)
    assert layer.recipe == ottava.Recipe.named("mxfp8")


def test_a_frozen_weight_keeps_its_bits_for_a_tied_embedding(device):
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50, bias=False))
    model[1].weight = model[0].weight
    model.to(device, torch.bfloat16).requires_grad_(False)
    tokens = torch.arange(50, device=device)
    before = model[0](tokens)
    ottava.convert(model, weights="packed")
    torch.testing.assert_close(model[0](tokens), before, rtol=0, atol=2**-20)


def test_converting_under_autocast_after_a_pass(device, mode):
    model, x = network(device), torch.randn(2, 32, device=device)
    with torch.autocast(x.device.type):
        dtype = model(x).dtype
        y = ottava.convert(model, weights=mode)(x)
    y.sum().backward()
    assert (y.dtype, model[0].weight.grad.dtype) == (dtype, torch.float32)


def test_a_gradient_dtype_is_kept(device, mode):
    layer = nn.Linear(16, 8, device=device, dtype=torch.bfloat16)
    layer.weight.grad_dtype = torch.float32
    for step in (mode, "plain"):
        ottava.convert(layer, weights=step)(layer.bias.new_ones(2, 16)).sum().backward()
        assert layer.weight.grad.dtype == torch.float32


def test_running_out_of_memory_half_way_leaves_a_sound_model(device, mode, monkeypatch):
    model, wrap = network(device), modes.wrap

    def wrap_the_first(weight, *arguments):
        if weight is model[1].weight:
            raise torch.OutOfMemoryError
        return wrap(weight, *arguments)

    monkeypatch.setattr(modes, "wrap", wrap_the_first)
    with pytest.raises(torch.OutOfMemoryError):
        ottava.convert(model, weights=mode)
    model(torch.randn(2, 32, device=device)).sum().backward()
    assert is_saved_as_plain_tensors(model.state_dict())


def test_a_model_inside_ddp_is_refused(mode):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(network("cpu"))
        with pytest.raises(ValueError, match="before wrapping"):
            ottava.convert(wrapped, weights=mode)
        assert type(wrapped.module[0]) is nn.Linear
    finally:
        dist.destroy_process_group()


def test_later_owners_give_ordinary_state_dicts(device, mode):
    model = ottava.convert(network(device), weights=mode)
    nn.utils.parametrizations.spectral_norm(model[0])
    model.append(nn.Embedding(16, 48))[2].weight = model[1].weight
    assert is_saved_as_plain_tensors(model.state_dict())
    assert model.bfloat16()[2].weight is model[1].weight


def test_copies_of_a_packed_parameter_are_ordinary(device):
    model = ottava.convert(network(device).bfloat16(), weights="packed")
    weight = model[0].weight
    with torch.no_grad():  # as in an optimizer that makes a master copy
        copies = weight.float(), torch.empty_like(weight, device="cpu")
    assert {type(each) for each in copies} == {torch.Tensor}
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(2 * vector, model.parameters())
    nn.utils.vector_to_parameters(vector, model.parameters())
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), vector)


def test_threads_share_a_cache(device):
    layer = nn.Linear(2048, 2048, False, device).requires_grad_(False)
    ottava.convert(layer, "mxfp8", weights="cached")
    x, together = torch.randn(1, 2048, device=device), threading.Barrier(4)

    def serve(_):
        together.wait()
        return layer(x)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            layer.state_dict()["weight"].neg_()
            assert_identical(list(pool.map(serve, range(4))), [layer(x)] * 4)


def test_torch_is_untouched_until_a_weight_is_held_and_other_subclasses_never_notice():
    program = """
import torch, ottava
from torch.testing._internal.two_tensor import TwoTensor

class Logged(TwoTensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        calls.append(func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

def assign():
    calls.clear()
    first.data = second
    return list(calls)

calls = []
first, second = (Logged(torch.ones(2), torch.ones(2)) for _ in range(2))
layer, before = ottava.convert(torch.nn.Linear(4, 4)), assign()
assert "PythonTLSSnapshot" not in torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
ottava.convert(layer, weights="packed")
assert assign() == before
"""
    run = subprocess.run([sys.executable, "-c", program], check=False, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
