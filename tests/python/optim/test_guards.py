"""Clipping, skipped steps, loss scaling, stepping in backward, and refusals."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ottava.optim import STATES, AdamW


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 100)).to(device)


def loss_of(model, step=0):
    weight = model[0].weight
    inputs = torch.randn(8, 20, generator=torch.Generator().manual_seed(step)).to(weight)
    return model(inputs).square().sum()


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("max_norm", [0.01, 1e6])
def test_clipping_equals_torchs(model, max_norm):
    twin = copy.deepcopy(model)
    groups = [{"params": layer.parameters()} for layer in model]
    # A large eps makes the update depend on the gradient's size.
    ours = AdamW(groups, eps=0.1, states="fp32", max_grad_norm=max_norm)
    theirs = torch.optim.AdamW(twin.parameters(), eps=0.1)
    assert ours.grad_norm is None
    for step in range(5):
        for each in (model, twin):
            each.zero_grad()
            loss_of(each, step).backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), max_norm)
        ours.step()
        theirs.step()
        torch.testing.assert_close(ours.grad_norm, norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_a_parameter_listed_twice_counts_once(device):
    parameter = nn.Parameter(torch.zeros(4, device=device))
    parameter.grad = torch.ones_like(parameter)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AdamW([parameter, parameter])
    optimizer.step()
    assert (optimizer.grad_norm, optimizer.state[parameter]["step"]) == (2, 1)


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf, 1e30])
def test_a_bad_gradient_skips_the_whole_step(model, states, poison):
    optimizer = AdamW([{"params": layer.parameters()} for layer in model], states=states)
    loss_of(model).backward()
    optimizer.step()
    before = snapshot(model, optimizer)
    model[2].weight.grad[-1, -1] = poison
    optimizer.step()
    assert_equal(snapshot(model, optimizer), before)
    assert optimizer.skipped_steps == 1

    model[2].weight.grad[-1, -1] = 0
    optimizer.step()
    assert (optimizer.skipped_steps, optimizer.state[model[0].bias]["step"]) == (1, 2)


def test_a_run_that_keeps_skipping_is_told(device):
    parameter = nn.Parameter(torch.zeros(4, device=device))
    optimizer = AdamW([parameter])

    def skip(steps):
        for value in [0.0] + [torch.nan] * steps:
            parameter.grad = torch.full_like(parameter, value)
            optimizer.step()
            assert optimizer.skipped_steps >= 0  # waits for the device

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        skip(9)
        skip(9)
    with pytest.warns(RuntimeWarning, match="skipped 10 steps in a row"):
        skip(12)


@pytest.mark.parametrize(("good_every", "warned"), [(10, [50, 100]), (2, [])])
def test_a_run_that_skips_most_steps_is_told(device, good_every, warned):
    parameter = nn.Parameter(torch.zeros(4, device=device))
    optimizer = AdamW([parameter])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(200):
            parameter.grad = torch.full_like(parameter, torch.nan if step % good_every else 1)
            optimizer.step()
            assert optimizer.skipped_steps >= 0  # waits for the device
    for warning, steps in zip(caught, warned, strict=True):
        assert f"of its last {steps} steps" in str(warning.message)


@pytest.mark.parametrize("grads", [None, "fp16"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(model, device, grads, unscale_first):
    twin = copy.deepcopy(model)
    options = {"eps": 0.1, "grads": grads, "max_grad_norm": 5.0}
    scaled, plain = AdamW(model.parameters(), **options), AdamW(twin.parameters(), **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    for factor in (1.0, torch.inf, 1.0):
        scaled.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        if unscale_first:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
    for _ in range(2):
        plain.zero_grad()
        loss_of(twin).backward()
        plain.step()
    assert (scaler.get_scale(), scaled.skipped_steps) == (512, 1)
    assert_equal(scaled.grad_norm, plain.grad_norm)
    assert_equal(*([p.grad + 0 for p in each.parameters()] for each in (model, twin)))
    assert_equal(snapshot(model, scaled), snapshot(twin, plain))


@pytest.mark.parametrize("grads", [None, "fp16"])
def test_a_loss_scale_may_grow_until_the_gradients_overflow(model, device, grads):
    twin = copy.deepcopy(model)
    scaled, plain = (AdamW(m.parameters(), grads=grads, max_grad_norm=1.0) for m in (model, twin))
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**100)
    scaler.scale(loss_of(model)).backward()
    scaler.step(scaled)
    loss_of(twin).backward()
    plain.step()
    assert scaled.skipped_steps == 0
    assert_equal(snapshot(model, scaled), snapshot(twin, plain))


@pytest.mark.parametrize("states", STATES[:3])
@pytest.mark.parametrize("size", [0.0, 1e-21, 1e-17, 4e-17])
def test_no_eps_is_too_small(device, states, size):
    parameter = nn.Parameter(torch.zeros(256, device=device))
    optimizer = AdamW([parameter], lr=1.0, eps=0.0, states=states)
    for step in range(50):
        parameter.grad = torch.full_like(parameter, size * (step % 5 < 4))
        optimizer.step()
    assert parameter.abs().max() <= 50


@pytest.mark.parametrize("options", [{"step_in_backward": True}, {"offload": True}], ids=str)
def test_options_that_save_memory_change_no_result(model, options):
    twin = copy.deepcopy(model.bfloat16())
    saving, plain = AdamW(model.parameters(), **options), AdamW(twin.parameters())
    for step in range(3):
        loss_of(model, step).backward()
        freed = [p.grad.untyped_storage().nbytes() < p.numel() for p in model.parameters()]
        loss_of(twin, step).backward()
        for optimizer in (saving, plain):
            optimizer.step()
            optimizer.zero_grad()
    assert freed == ["step_in_backward" in options] * 4
    assert saving.state[model[0].bias]["moments"].is_cpu or "offload" not in options
    torch.testing.assert_close(saving.grad_norm, plain.grad_norm)
    torch.testing.assert_close(
        snapshot(model, saving), snapshot(twin, plain), rtol=0, atol=0, check_device=False
    )


def test_stepping_in_backward_under_activation_checkpointing(model, device):
    twin = copy.deepcopy(model)
    optimizers = AdamW(model.parameters(), step_in_backward=True), AdamW(twin.parameters())
    inputs = torch.randn(8, 20, device=device)
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        checkpoint(each, inputs, use_reentrant=False).sum().backward()
        optimizer.step()
    assert_equal(model.state_dict(), twin.state_dict())


def test_stepping_in_backward_refuses_what_it_cannot_honour(model, device):
    for options in ({"max_grad_norm": 1.0}, {"grads": "fp16"}):
        with pytest.raises(ValueError, match="step_in_backward"):
            AdamW(model.parameters(), step_in_backward=True, **options)
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    loss_of(model).backward()
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        loss_of(model).backward()
    assert_equal(snapshot(model, optimizer), before)

    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))
    refusals = {
        "GradScaler": lambda: scaler.step(optimizer),
        "cannot clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        "clamp": lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        "only its norm": lambda: model[0].bias.grad.norm(1),
        "freed": torch.optim.SGD(model.parameters()).step,
    }
    for message, use in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            use()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        loss_of(model).backward()
    assert_equal(snapshot(model, optimizer), before)


def test_a_scaled_backward_pass_is_refused_before_it_steps(model, device):
    twin = copy.deepcopy(model)
    optimizer, plain = AdamW(model.parameters(), step_in_backward=True), AdamW(twin.parameters())
    scaler, disabled = (torch.amp.GradScaler(device.type, enabled=on) for on in (True, False))
    for step in range(2):
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(loss_of(model)).backward()
        scaler.scale(loss_of(twin)).backward()  # which is another optimizer's affair
        plain.zero_grad()
        for each, its_optimizer in ((model, optimizer), (twin, plain)):
            disabled.scale(loss_of(each, step)).backward()
            its_optimizer.step()
    assert_equal(snapshot(model, optimizer), snapshot(twin, plain))


def test_stepping_in_backward_keeps_the_norm(model):
    gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    loss_of(model).backward()
    torch.testing.assert_close(model[0].weight.grad.data.norm(), gradients[0].norm())
    norm = nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    optimizer.step()
    torch.testing.assert_close(
        [norm, optimizer.grad_norm], [nn.utils.get_total_norm(gradients)] * 2
    )
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("options", [{"step_in_backward": True}, {"grads": "fp16"}], ids=str)
@pytest.mark.parametrize("change", ["unfrozen after loading", "set later", "swapped"])
def test_options_take_hold_after_a_change(model, options, change):
    optimizer = AdamW(model.parameters(), **({} if change == "set later" else options))
    if change == "set later":
        optimizer.param_groups[0].update(options)
    elif change == "swapped":
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
    else:
        model.requires_grad_(False)
        optimizer.load_state_dict(optimizer.state_dict())
        model.requires_grad_(True)
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    loss_of(model).backward()
    assert type(model[0].weight.grad) is not torch.Tensor


@pytest.mark.parametrize("options", [{}, {"step_in_backward": True}, {"grads": "fp16"}], ids=str)
def test_scalar_and_empty_parameters(device, options):
    parameters = [nn.Parameter(torch.ones(shape, device=device)) for shape in [(), (0,), (0, 3)]]
    optimizer = AdamW(parameters, lr=0.25, weight_decay=0.0, **options)
    for _ in range(2):
        sum(parameter.sum() for parameter in parameters).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.load_state_dict(optimizer.torch_state_dict())
    assert parameters[0].item() == pytest.approx(0.5, abs=1e-3)


def test_stepping_in_backward_spares_a_parameter_with_a_bad_gradient(model):
    optimizer = AdamW(model.parameters(), step_in_backward=True, capturable=True)
    before = snapshot(model, optimizer)
    (loss_of(model) * torch.nan).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), torch.inf).isnan()
    optimizer.step()
    assert_equal(snapshot(model, optimizer), before)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("replaced", [False, True])
def test_a_former_optimizer_stops_stepping_in_backward(model, replaced):
    optimizers = [AdamW(model.parameters(), step_in_backward=True)]
    if replaced:
        optimizers.append(AdamW(model.parameters()))
    else:
        optimizers.clear()
        gc.collect()
    before = copy.deepcopy(model.state_dict())
    loss_of(model).backward()
    assert_equal(model.state_dict(), before)


def test_a_model_that_is_moved_or_unfrozen_later(device):
    model = nn.Sequential(nn.Linear(20, 8, device="meta"))
    model[0].bias.requires_grad_(False)
    optimizer = AdamW(model.parameters())
    for parameter in model.parameters():
        real = torch.ones(parameter.shape, dtype=torch.bfloat16, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(real))
    loss_of(model).backward()
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1.0},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": torch.nan},
        {"weight_decay": "0.1"},
        {"states": "int8"},
        {"grads": "bf16"},
        {"max_grad_norm": 0},
        {"max_grad_norm": "1.0"},
        {"offload": "no"},
        {"differentiable": True},
    ],
    ids=str,
)
def test_bad_options_are_named(model, options):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        AdamW(model.parameters(), **options)
    optimizer = AdamW(model[0].parameters())
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": model[2].parameters(), **options})
    assert len(optimizer.param_groups) == 1


def test_what_cannot_be_optimised_is_refused(model, device):
    with pytest.raises(ValueError, match="max_grad_norm must be the same"):
        AdamW([{"params": model[i].parameters(), "max_grad_norm": i + 1} for i in (0, 2)])
    with pytest.raises(TypeError, match="float64"):
        AdamW(model.double().parameters())
    table = nn.Embedding(4, 4, sparse=True, device=device)
    table(torch.tensor([1], device=device)).sum().backward()
    with pytest.raises((ValueError, RuntimeError), match="gradient must be dense"):
        AdamW(table.parameters()).step()
    optimizer = AdamW(table.parameters(), grads="fp16")
    optimizer.zero_grad()
    with pytest.raises((ValueError, RuntimeError), match="gradient must be dense"):
        table(torch.tensor([1], device=device)).sum().backward()
