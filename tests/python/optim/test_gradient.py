"""grads="fp16"."""

import copy
import io

import pytest
import torch
from torch import nn

from ottava.optim import AdamW, ScaledGradient


def accumulate(parameter, gradients):
    for gradient in gradients:
        parameter.backward(gradient)


@pytest.fixture
def held(device):
    """A parameter with a scaled gradient, its optimizer, and the gradient's value."""
    parameter = nn.Parameter(torch.zeros(6, 50, device=device))
    optimizer = AdamW([parameter], grads="fp16")
    value = torch.randn_like(parameter).half().float() * 2**-30
    parameter.backward(value)
    return parameter, optimizer, value


def assert_near(found, expected):
    """Within one rounding to fp16."""
    torch.testing.assert_close(found, expected, rtol=2**-10, atol=0)


def test_it_takes_two_bytes_an_element(held):
    gradient = held[0].grad
    assert (type(gradient), gradient.dtype) == (ScaledGradient, torch.float32)
    assert gradient.payload.untyped_storage().nbytes() == 2 * gradient.numel()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_256_micro_batches_beat_bf16(device, size):
    parameter = nn.Parameter(torch.zeros(1000, dtype=torch.bfloat16, device=device))
    optimizer = AdamW([parameter], grads="fp16")
    gradients = (torch.randn(256, 1000, device=device) * size).bfloat16()
    accumulate(parameter, gradients)
    exact = gradients.double().sum(0)
    ours = (parameter.grad.decode(torch.float32) - exact).norm()
    assert 4 * ours < (sum(gradients) - exact).norm()
    optimizer.zero_grad()
    assert parameter.grad is None


READS = {
    "clone": lambda g: g.clone(),
    "arithmetic": lambda g: g * 3 + g,
    "norm": lambda g: g.norm(),
    "other norms": lambda g: torch.stack([g.norm(1), g.norm(torch.inf), g.norm(dim=1)[0]]),
    "a view's norm": lambda g: g[1:, ::2].norm(),
    "cat": lambda g: torch.cat([g.flatten(), g.t().reshape(-1)]),
    "item": lambda g: torch.tensor(g[2, 3].item()),
    "format": lambda g: torch.tensor(float(f"{g[2, 3]:.8e}")),
    "a reshaped copy": lambda g: g.t().reshape(-1).mul_(2) + g.flatten(),
    "to": lambda g: g.to(torch.float64),
    "tolist": lambda g: torch.tensor(g.tolist()),
    "numpy": lambda g: torch.tensor(g.cpu().numpy()),
    "deepcopy": copy.deepcopy,
    "foreach": lambda g: torch._foreach_norm([g, torch.ones_like(g)])[0],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_readers_see_the_value(held, read, mode):
    parameter, _, value = held
    with mode():
        torch.testing.assert_close(read(parameter.grad), read(value), rtol=1e-6, atol=0)


def test_it_saves_as_an_ordinary_tensor(held):
    file = io.BytesIO()
    torch.save(held[0].grad, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), held[2])


WRITES = {
    "mul": lambda g: g.mul_(-3.0),
    "div": lambda g: g.div_(torch.tensor(7.0)),
    "mul by a row": lambda g: g.mul_(torch.arange(50.0, device=g.device)),
    "through data": lambda g: g.data.mul_(1e10),
    "assigned data": lambda g: setattr(g, "data", torch.ones_like(g)),
    "add": lambda g: g.add_(torch.full_like(g, 1e-9), alpha=-2),
    "add itself": lambda g: g.add_(g),
    "copy": lambda g: g.copy_(torch.ones(50, device=g.device)),
    "clamp": lambda g: g.clamp_(-1e-10, 1e-10),
    "a row": lambda g: g[2].zero_(),
    "a column": lambda g: g.t()[3].mul_(100),
    "an element": lambda g: g.view(-1).__setitem__(7, torch.inf),
    "a mask": lambda g: g.__setitem__(g > 0, 0),
    "chunks": lambda g: torch._foreach_add_(list(g.chunk(2)), 1e-8),
    "out": lambda g: torch.neg(g, out=g),
    "zero": lambda g: g.mul_(torch.nan).zero_(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_gradient(held, write, mode):
    parameter, _, value = held
    with mode():
        write(parameter.grad)
    write(value)
    assert_near(parameter.grad.clone(), value)
    assert type(parameter.grad) is ScaledGradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_moves_with_its_model(device, dtype):
    model = nn.Linear(4, 4)
    optimizer = AdamW(model.parameters(), grads="fp16")
    model(torch.ones(4)).sum().backward()
    model.to(device, dtype)
    torch.testing.assert_close(model.weight.grad.clone(), torch.ones_like(model.weight))
    model.float()(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * 20**0.5)


def test_raw_access_is_refused(held):
    gradient = held[0].grad
    for access in (gradient.data_ptr, gradient.t_, lambda: gradient.view(torch.int32)):
        with pytest.raises(RuntimeError):
            access()
    with pytest.raises(RuntimeError, match="incompatible"):
        held[2].data = gradient


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_changes_only_the_scale(held, foreach):
    parameter, _, value = held
    parameter.grad.mul_(2**30)
    payload = parameter.grad.payload.clone()
    norm = nn.utils.clip_grad_norm_([parameter], 0.5, foreach=foreach)
    torch.testing.assert_close(norm, value.norm() * 2**30)
    torch.testing.assert_close(parameter.grad.clone(), value * 0.5 / value.norm())
    assert torch.equal(parameter.grad.payload, payload)


def test_zeroing_in_place_forgets_a_bad_gradient(held):
    parameter, optimizer, value = held
    parameter.backward(torch.full_like(value, torch.nan))
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    parameter.backward(value)
    assert optimizer.skipped_steps == 1
    assert torch.equal(parameter.grad, value)


def test_the_step_is_that_of_the_decoded_gradient(held):
    parameter, optimizer, value = held
    twin = nn.Parameter(parameter.detach().clone())
    twin.grad = value
    optimizer.step()
    AdamW([twin]).step()
    assert torch.equal(parameter, twin)


def test_a_collective_writes_through(held, tmp_path, monkeypatch):
    parameter, _, value = held
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        distributed.all_gather([parameter.grad], 2 * value)
        distributed.all_reduce(parameter.grad)
    finally:
        distributed.destroy_process_group()
    assert torch.equal(parameter.grad, 2 * value)


def test_a_compiled_training_step(device):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(8, 8, device=device)
        optimizer = AdamW(model.parameters(), grads="fp16")

        def step(inputs):
            for _ in range(2):
                model(inputs).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        for inputs in torch.randn(3, 4, 8, device=device):
            wrap(step)(inputs)
        return model.state_dict(), optimizer.grad_norm

    compiled = train(lambda step: torch.compile(step, backend="aot_eager"))
    torch.testing.assert_close(compiled, train(lambda step: step))
