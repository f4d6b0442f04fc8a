"""What users and frameworks do to `optimizer.state` and to the parameters behind it."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ottava.optim import AdamW
from reference import assert_identical


def step(optimizer, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)
    optimizer.step()


def started(device, kind=AdamW, **options):
    parameter = nn.Parameter(torch.ones(6, 5, device=device))
    optimizer = kind([parameter], 0.01, **options)
    step(optimizer)
    return optimizer, parameter


def zero_if_present(optimizer, parameter):
    if "exp_avg" in optimizer.state[parameter]:
        optimizer.state[parameter]["exp_avg"].zero_()


def scale_rows(optimizer, parameter):
    optimizer.state[parameter].get("exp_avg_sq")[:2] *= 4


def assign(optimizer, parameter):
    optimizer.state[parameter]["exp_avg"] = torch.ones_like(parameter)


def update(optimizer, parameter):
    optimizer.state[parameter].update(max_exp_avg_sq=torch.ones_like(parameter))


def remove_each(optimizer, parameter):
    for name in ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        optimizer.state[parameter].pop(name, None)


def zero_every_tensor(optimizer, parameter):
    for value in optimizer.state[parameter].values():
        value.zero_()


def prune_rows(optimizer, parameter):
    state = optimizer.state.pop(parameter)
    for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        state[name] = state[name][::2]
    pruned = optimizer.param_groups[0]["params"][0] = nn.Parameter(parameter.detach()[::2].clone())
    optimizer.state[pruned] = state


@pytest.mark.parametrize(
    "edit",
    [zero_if_present, scale_rows, assign, update, remove_each, zero_every_tensor, prune_rows],
)
@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_moments_may_be_edited_as_torchs_are(device, edit, through_a_checkpoint):
    def run(kind, **options):
        optimizer, parameter = started(device, kind, amsgrad=True, **options)
        edit(optimizer, parameter)
        if through_a_checkpoint:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(optimizer, 1)
        return optimizer.param_groups[0]["params"]

    torch.testing.assert_close(run(AdamW, states="fp32"), run(torch.optim.AdamW))


def test_reading_moments_by_name_changes_nothing(device):
    (optimizer, parameter), (undisturbed, twin) = started(device), started(device)
    for seed in range(1, 4):
        assert optimizer.state[parameter]["exp_avg"].shape == parameter.shape
        assert "max_exp_avg_sq" not in optimizer.state[parameter]
        step(optimizer, seed)
        step(undisturbed, seed)
    assert_identical(parameter, twin)
    assert list(optimizer.state[parameter]) == ["step", "moments", "layout"]


def test_an_edit_through_a_moment_of_an_earlier_step_is_refused(device):
    optimizer, parameter = started(device)
    kept = optimizer.state[parameter]["exp_avg"]
    step(optimizer)
    step(optimizer)
    kept.zero_()
    with pytest.raises(RuntimeError, match="'exp_avg' before an earlier step"):
        step(optimizer)
    step(optimizer)


@pytest.mark.parametrize("save", [AdamW.state_dict, AdamW.torch_state_dict])
def test_the_users_keys_are_kept(device, save):
    parameter = nn.Parameter(torch.ones(6, 5, device=device))
    optimizer = AdamW([parameter])
    own = {"average": torch.full_like(parameter, 3), "count": 7}
    optimizer.state[parameter].update(own)
    optimizer.state["schedule"] = {"phase": 2}
    step(optimizer)
    loader = AdamW([parameter], states="hif8")
    loader.load_state_dict(copy.deepcopy(save(optimizer)))
    step(loader)
    assert_identical({key: loader.state[parameter][key] for key in own}, own)
    assert (loader.state["schedule"], loader.state[parameter]["step"]) == ({"phase": 2}, 2)


def test_torchs_tree_functions_see_the_tensors(device):
    optimizer, _ = started(device)
    assert list(map(type, tree_leaves(list(optimizer.state.values())))) == [torch.Tensor] * 3


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_replaced_parameter_and_its_moments_are_freed_at_once(device, has_stepped):
    optimizer = AdamW([nn.Parameter(torch.ones(6, 5, device=device))], grads="fp16")
    parameters = optimizer.param_groups[0]["params"]
    old = [weakref.ref(parameters[0])]
    if has_stepped:
        step(optimizer)
        old.append(weakref.ref(optimizer.state.pop(parameters[0])["moments"]))
    parameters[0] = nn.Parameter(torch.ones(7, device=device))
    assert not any(reference() is not None for reference in old)
    step(optimizer)
    assert optimizer.state_dict()["state"][0]["step"] == 1


def test_a_dropped_parameter_is_not_saved_and_may_come_back(device):
    parameters = [nn.Parameter(torch.ones(4, device=device)) for _ in range(2)]
    optimizer = AdamW(parameters, step_in_backward=True)
    for dropped in (False, True, False):
        optimizer.param_groups[0]["params"] = parameters[dropped:]
        sum(parameters).sum().backward()
        optimizer.step()
        parameters[0].grad = None
        assert len(optimizer.state_dict()["state"]) == 2 - dropped
    assert [optimizer.state[parameter]["step"] for parameter in parameters] == [2, 3]


def test_a_parameter_may_be_resized_until_its_first_update(device):
    parameters = [nn.Parameter(torch.ones(6, 5, device=device)) for _ in range(2)]
    optimizer = AdamW(parameters)
    parameters[0].data = torch.ones(8, 5, device=device)
    parameters[0].grad = torch.ones_like(parameters[0])
    optimizer.step()
    parameters[1].data = torch.ones(9, 5, device=device)
    step(optimizer)
    parameters[1].data = torch.ones(5, 9, device=device)
    with pytest.raises(ValueError, match=r"parameter 1: it is for shape \(9, 5\)"):
        step(optimizer)
    assert [optimizer.state[parameter]["step"] for parameter in parameters] == [2, 1]


def test_there_is_no_state_before_the_first_step_unless_it_may_be_captured(device):
    parameters = [nn.Parameter(torch.ones(4, device=device)) for _ in range(2)]
    optimizer = AdamW(parameters)
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state
    parameters[0].grad = torch.ones_like(parameters[0])
    optimizer.step()
    assert len(optimizer.state) == len(AdamW(parameters, capturable=True).state) == 2


def test_accelerate_neither_makes_nor_copies_state(device):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=device.type == "cpu")
    assert not accelerator.prepare(AdamW(nn.Linear(4, 4).parameters(), offload=True)).state
    optimizer, parameter = started(device)
    moments = optimizer.state[parameter]["moments"]
    assert accelerator.prepare(optimizer).state[parameter]["moments"] is moments


def test_a_gradient_in_main_grad_is_refused(device):
    optimizer, parameter = started(device)
    optimizer.zero_grad()
    optimizer.step()
    parameter.main_grad = torch.ones_like(parameter)
    with pytest.raises(RuntimeError, match="parameter 0 has its gradient in main_grad"):
        optimizer.step()
    parameter.grad = parameter.main_grad
    optimizer.step()
    assert optimizer.state[parameter]["step"] == 2
