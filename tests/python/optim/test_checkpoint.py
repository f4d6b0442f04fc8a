"""state_dict, and conversion to and from torch's."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from ottava.optim import STATES, AdamW

SHAPES = [(3, 100), (7,), (0,)]


def parameters_on(device, dtype=torch.float32, shapes=SHAPES):
    return [nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in shapes]


def train(optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn(parameter.shape, generator=generator).pow(3).to(parameter)
        optimizer.step()
    return optimizer


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def moments(optimizer):
    return optimizer.torch_state_dict()["state"]


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize("save", [AdamW.state_dict, AdamW.torch_state_dict])
def test_resuming_is_exact(device, states, save):
    whole, halves = (parameters_on(device, torch.bfloat16) for _ in range(2))
    options = {"lr": 0.01, "amsgrad": True, "states": states}
    expected = train(AdamW(whole, **options), range(20))
    saved = through_a_file(save(train(AdamW(halves, **options), range(10))))
    resumed = AdamW(halves, states=states, offload=True)
    resumed.load_state_dict(saved)
    train(resumed, range(10, 20))
    assert_equal((halves, moments(resumed)), (whole, moments(expected)))


@pytest.mark.parametrize("states", STATES)
def test_decoded_moments_encode_to_themselves(device, states):
    spread = 10 ** (torch.rand(500, 1, device=device) * 12 * torch.rand(500, 128, device=device))
    size = 10 ** torch.linspace(-25, 3, 500, device=device)[:, None] * spread
    (parameter,) = parameters_on(device, shapes=[size.shape])
    optimizer = AdamW([parameter], states=states)
    for _ in range(3):
        parameter.grad = size * torch.randn_like(size) * (torch.rand_like(size) < 0.7)
        optimizer.step()
    exported = optimizer.torch_state_dict()
    optimizer.load_state_dict(exported)
    assert optimizer.skipped_steps == 0
    assert_equal(moments(optimizer), exported["state"])


@pytest.mark.parametrize("source", ["torch", *STATES])
@pytest.mark.parametrize("target", STATES)
def test_any_checkpoint_loads(device, source, target):
    parameters = parameters_on(device)
    if source == "torch":
        saver = train(torch.optim.AdamW(parameters, lr=0.5), range(5))
        expected = saver.state_dict()["state"]
    else:
        saver = train(AdamW(parameters, lr=0.5, states=source), range(5))
        expected = moments(saver)
    loader = AdamW(parameters, states=target)
    loader.load_state_dict(through_a_file(saver.state_dict()))
    assert (loader.param_groups[0]["lr"], loader.param_groups[0]["states"]) == (0.5, target)
    for key, found in moments(loader)[0].items():
        wanted = expected[0][key].cpu()
        assert (found - wanted).norm() <= (0 if target == "fp32" else 0.08) * wanted.norm()


def test_torch_continues_from_an_export(device):
    ours, theirs = parameters_on(device), parameters_on(device)
    optimizer = train(AdamW(ours, lr=0.01, amsgrad=True, states="fp32"), range(5))
    with torch.no_grad():
        torch._foreach_copy_(theirs, ours)
    reference = torch.optim.AdamW(theirs)
    reference.load_state_dict(through_a_file(optimizer.torch_state_dict()))
    train(optimizer, range(5, 10))
    train(reference, range(5, 10))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_a_copy_of_the_optimizer_continues_alike(device):
    optimizer = train(AdamW(parameters_on(device, torch.bfloat16)), range(3))
    twin = copy.deepcopy(optimizer)
    assert_equal(*(train(each, range(3)).param_groups[0]["params"] for each in (optimizer, twin)))


def test_state_that_is_assigned_or_cleared_is_used(device):
    parameters = parameters_on(device)
    donor, optimizer = train(AdamW(parameters, states="hif8"), range(5)), AdamW(parameters)
    optimizer.state[parameters[0]] = donor.state[parameters[0]]
    train(optimizer, [0])
    del optimizer.state[parameters[1]]
    train(optimizer, [1])
    assert [optimizer.state[p]["step"] for p in parameters] == [7, 1, 2]


def test_a_tensor_lr_and_the_skip_count_survive(device):
    parameters = parameters_on(device)
    saver = AdamW(parameters, lr=0.25)
    parameters[0].grad = torch.full_like(parameters[0], torch.nan)
    saver.step()
    lr = torch.tensor(1.0, device=device)
    loader = AdamW(parameters, lr=lr)
    loader.load_state_dict(saver.state_dict())
    assert loader.param_groups[0]["lr"] is lr
    assert (lr, loader.skipped_steps) == (0.25, 1)


def test_groups_that_share_a_tensor_lr_load_their_own_rates(device):
    parameters = parameters_on(device)
    saver = AdamW([{"params": [p], "lr": 2.0**-i} for i, p in enumerate(parameters)])
    loader = AdamW([{"params": [p]} for p in parameters], lr=torch.tensor(3.0, device=device))
    loader.load_state_dict(saver.state_dict())
    assert [group["lr"].item() for group in loader.param_groups] == [1, 0.5, 0.25]


def test_names_may_change_but_not_their_order(device):
    parameters = parameters_on(device, shapes=[(4,), (4,)])
    saved = AdamW(zip("ab", parameters, strict=True)).state_dict()
    with pytest.raises(ValueError, match="another order"):
        AdamW(zip("ba", parameters, strict=True)).load_state_dict(saved)
    for kind in (AdamW, torch.optim.AdamW):
        for loader in (kind(zip("xy", parameters, strict=True)), kind(parameters)):
            loader.load_state_dict(saved)
            assert loader.param_groups[0]["param_names"] == ["a", "b"]


def test_version_1_still_opens(device):
    codes = [0x38, 0xC0, *[0] * 14, 255, 254, *[0] * 14]
    scales = torch.tensor([0x3F000000, (0x40800000 - (255 << 20)) | 20], dtype=torch.int32)
    held = {
        "step": torch.tensor(3),
        "moments": torch.cat([torch.tensor(codes, dtype=torch.uint8), scales.view(torch.uint8)]),
        "layout": torch.tensor([1, 0, 0, 3]),
    }
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    (parameter,) = parameters_on(device, torch.bfloat16, [(3,)])
    optimizer = AdamW([parameter])
    optimizer.load_state_dict({"version": 1, "state": {0: held}, "param_groups": [group]})
    found = moments(optimizer)[0]
    assert found["exp_avg"].tolist() == [0.5 * 4, -1.0 * 2, 0]
    assert found["exp_avg_sq"].tolist() == [4.0**2, 3.75**2, 0]
    optimizer.param_groups[0]["lr"] = 0
    assert train(optimizer, [0]).state[parameter]["master"].tolist() == [1, 1, 1]


def change(key, function):
    return lambda saved: saved["state"][1].update({key: function(saved["state"][1][key])})


DAMAGE = {
    "no 'state'": lambda saved: saved.pop("state"),
    "version is 3": lambda saved: saved.update(version=3),
    "version is 9": change("layout", lambda layout: layout + torch.tensor([8, 0, 0, 0])),
    "'layout' is damaged": change("layout", lambda layout: layout.float()),
    r"shape \(8,\)": change("layout", lambda layout: layout + torch.tensor([0, 0, 0, 1])),
    "'moments' must be": change("moments", lambda buffer: buffer[:-1]),
    "not finite": change("moments", lambda buffer: torch.full_like(buffer, 255)),
    "not a count": change("step", lambda step: -step),
    "no tensor 'moments'": lambda saved: saved["state"][1].pop("moments"),
    "saved with 3 states": lambda saved: saved["state"].pop(1),
    "3 states, and has 2": lambda saved: saved["state"][1].clear(),
    "not a list of indices": lambda saved: saved["param_groups"][0].update(params=None),
    "maximize must be": lambda saved: saved["param_groups"][0].update(maximize="no"),
    "same parameters": lambda saved: saved["state"].update({5: {}}),
    "2 parameter groups": lambda saved: saved["param_groups"].append({}),
    "has 2 parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    "lacks betas": lambda saved: saved["param_groups"][0].pop("betas"),
    "eps must be": lambda saved: saved["param_groups"][0].update(eps=None),
    "amsgrad needs": lambda saved: saved["param_groups"][0].update(amsgrad=True),
    "always decoupled": lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_before_anything_changes(device, message):
    saved = train(AdamW(parameters_on(device), lr=0.5), range(2)).state_dict()
    DAMAGE[message](saved)
    optimizer = train(AdamW(parameters_on(device)), range(3))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("saver", [AdamW, torch.optim.AdamW])
def test_another_models_checkpoint_is_refused(device, saver):
    saved = train(saver(parameters_on(device, shapes=[(100, 3), (7,), (0,)])), [0]).state_dict()
    with pytest.raises(ValueError, match=r"parameter 0: it is for shape \(100, 3\)"):
        AdamW(parameters_on(device)).load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
def test_a_folder_without_master_weights_loads_in_part(device, tmp_path, flat):
    """As torch.distributed.checkpoint stored version 1."""
    model = nn.ParameterList(parameters_on(device, torch.bfloat16, SHAPES[:2]))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saver, loader = train(AdamW(model.parameters()), range(3)), AdamW(model.parameters())
    del saver.state[model[1]]["master"]
    dcp.save(get_optimizer_state_dict(model, saver, options=options), checkpoint_id=tmp_path)
    model.zero_grad()
    target = get_optimizer_state_dict(model, loader, options=options)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(target, checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(model, loader, target, options=options)
    assert not loader.state[model[1]].pop("master").any()
    assert_equal(moments(loader), moments(saver))
