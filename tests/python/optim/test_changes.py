"""A step reuses the last one's batches, and must notice whatever a user has changed since."""

import random
import weakref

import pytest
import torch
from torch import nn

from ottava.optim import AdamW, ScaledGradient


def replace_data(optimizer, parameter):
    parameter.data = parameter.data * 0.5


def drop_gradient(optimizer, parameter):
    parameter.grad = None


def scale_gradient(optimizer, parameter):
    held = ScaledGradient.encode(parameter.grad)
    parameter.grad = held if isinstance(optimizer, AdamW) else held.decode()


def forget_state(optimizer, parameter):
    optimizer.state.pop(parameter, None)


def empty_state(optimizer, parameter):
    optimizer.state[parameter].clear()


def replace_step(optimizer, parameter):
    state = optimizer.state[parameter]
    state["step"] = state["step"] + 5


def replace_moments(optimizer, parameter):
    state = optimizer.state[parameter]
    for name in state.keys() & {"moments", "exp_avg", "exp_avg_sq"}:
        state[name] = torch.zeros_like(state[name])


def swap_states(optimizer, parameter):
    state, other = optimizer.state, optimizer.param_groups[1]["params"][-1]
    state[parameter], state[other] = state[other], state[parameter]


def reverse_parameters(optimizer, parameter):
    optimizer.param_groups[0]["params"].reverse()


def move_to_the_next_group(optimizer, parameter):
    first, second = (group["params"] for group in optimizer.param_groups[:2])
    if len(first) > 1:
        second.insert(0, first.pop())


def replace_group(optimizer, parameter):
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"lr": 0.03}


def replace_parameter(optimizer, parameter):
    other = nn.Parameter(parameter.detach() + 1)
    other.grad = parameter.grad
    optimizer.param_groups[0]["params"][0] = other


def add_group(optimizer, parameter):
    other = nn.Parameter(parameter.detach() + 1)
    other.grad = parameter.grad.clone()
    optimizer.add_param_group({"params": [other]})


CHANGES = [
    *(replace_data, drop_gradient, scale_gradient, forget_state, empty_state, replace_step),
    *(replace_moments, swap_states, reverse_parameters, move_to_the_next_group, replace_group),
    *(replace_parameter, add_group),
]


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained(make, changes, device):
    """`changes` has one for each step, or None."""
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(40, device=device)) for _ in range(5)]
    optimizer = make([{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.1}])
    for change in changes:
        for parameter in parameters_of(optimizer):
            parameter.grad = torch.randn_like(parameter)
        if change:
            change(optimizer, optimizer.param_groups[0]["params"][0])
        optimizer.step()
    return parameters_of(optimizer)


def assert_follows_torch(changes, device):
    found = trained(lambda groups: AdamW(groups, lr=0.01, states="fp32"), changes, device)
    expected = trained(lambda groups: torch.optim.AdamW(groups, lr=0.01), changes, device)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_hold_at_once(device, change):
    assert_follows_torch([None, None, change, None, None], device)


@pytest.mark.parametrize("seed", range(10))
def test_any_run_of_changes(device, seed):
    choices = [None, *(change for change in CHANGES if change is not drop_gradient)]
    assert_follows_torch([None, *random.Random(seed).choices(choices, k=12)], device)


@pytest.fixture
def stepped(device):
    parameter = nn.Parameter(torch.ones(300, device=device))
    parameter.grad = torch.ones_like(parameter)
    optimizer = AdamW([parameter])
    optimizer.step()
    return optimizer, parameter


def test_another_format_takes_hold_at_once(stepped):
    optimizer, parameter = stepped
    optimizer.param_groups[0]["states"] = "fp32"
    optimizer.step()
    assert optimizer.state[parameter]["moments"].nbytes >= 8 * parameter.numel()
    assert optimizer.state[parameter]["step"] == 2


def test_neither_gradients_nor_old_moments_are_kept_alive(stepped):
    optimizer, parameter = stepped
    gradient = weakref.ref(parameter.grad)
    optimizer.zero_grad()
    assert gradient() is None
    moments = weakref.ref(optimizer.state[parameter]["moments"])
    optimizer.load_state_dict(optimizer.torch_state_dict())
    assert moments() is None
