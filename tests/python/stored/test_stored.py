"""What each release stored still opens whole. write.py made the files."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn

import ottava
from ottava.optim import AdamW
from ottava.tools.cli import main
from ottava.tools.train import checkpoint
from reference import assert_identical, error

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"))
FP8_ERROR = 0.1  # of a few layers, whose weights a later release may round to other codes
MODELS = ["plain", "cached", "packed", "frozen", "delayed"]
MODELS += ["fused block", "gated mlp", "experts", "conv1d", "tied"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def unpack(request, tmp_path, monkeypatch):
    """Unpacks an archive into the working folder, and returns what its files should hold."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        with tarfile.open(request.param / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
        return torch.load("expected.pt")

    return run


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


def contents(model):
    return {key: value.float().clone() for key, value in model.state_dict().items()}


def assert_moments(optimizer, expected):
    found = optimizer.torch_state_dict() if isinstance(optimizer, AdamW) else optimizer.state_dict()
    for index, state in expected.items():
        assert_identical({name: found["state"][index][name].float() for name in state}, state)


def assert_learns(model, optimizer, *inputs):
    losses = []
    for _ in range(12):
        losses.append((model(*inputs).float() - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", ["fp8", "fp8 amsgrad", "hif8", "mxfp8 amsgrad", "fp32"])
def test_an_optimizers_state_dict(unpack, name):
    expected = unpack("optimizers")[name]
    model = nn.Linear(37, 8, dtype=expected["dtype"])
    optimizer = AdamW(model.parameters(), states=name.split()[0])
    optimizer.load_state_dict(torch.load("state_dicts.pt")[name])
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert optimizer.param_groups[0]["amsgrad"] == ("amsgrad" in name)
    assert_moments(optimizer, expected["state"])
    assert_learns(model, optimizer, torch.randn(4, 37, dtype=expected["dtype"]))


def test_a_pickled_optimizer(unpack):
    expected = unpack("optimizers")["pickled"]
    model, optimizer = torch.load("pickled.pt", weights_only=False)
    assert_identical(contents(model), expected["model"])
    assert_moments(optimizer, expected["state"])
    assert_learns(model, optimizer, expected["input"])


def test_float8_tensors(unpack):
    expected = unpack("tensors")
    saved = torch.load("tensors.pt")
    for name, (format, block, values, transposed) in expected.items():
        assert (saved[name].format, saved[name].block) == (format, block)
        assert_identical(saved[name].dequantize(), values)
        assert_identical(saved[name].t().dequantize(), transposed)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model(unpack, name):
    expected = unpack("models")[name]
    model = torch.load(f"{name}.pt", weights_only=False)
    assert_identical(contents(model), expected["contents"])
    assert expected["parameters"] == {
        key: (p.dtype, p.requires_grad, ottava.weights.mode_of(p))
        for key, p in model.named_parameters()
    }
    assert error(model(*expected["inputs"]), expected["output"]) < FP8_ERROR
    if name in ("fused block", "gated mlp"):
        assert set(ottava.fused.fusion_notes(model).values()) == {"fused"}
    if name == "frozen":
        assert not model[0].weight.store.has_remainder
        model.requires_grad_()
    assert_learns(model, AdamW(model.parameters(), 0.02), *expected["inputs"])
    if name == "delayed":
        key = "0.fp8_scales_v1"
        assert not torch.equal(model.state_dict()[key], expected["contents"][key])


def test_the_histories_of_delayed_scaling(unpack):
    expected = unpack("models")["delayed"]
    model = ottava.convert(mlp(), "delayed")
    model.load_state_dict(torch.load("delayed state_dict.pt"))
    assert_identical(contents(model), expected["contents"])
    assert error(model(*expected["inputs"]), expected["output"]) < FP8_ERROR


@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_a_folder_that_two_ranks_saved(unpack, kind):
    expected = unpack("folder")
    model = ottava.convert(mlp(), "delayed", weights="cached")
    optimizer = kind(model.parameters(), **{"states": "fp32"} if kind is AdamW else {})
    assert ottava.distributed.load("sharded", model, optimizer) == {"step": 3}
    assert_identical(contents(model), expected["model"])
    assert_moments(optimizer, expected["state"])
    assert_learns(model, optimizer, torch.randn(4, 8))


@pytest.mark.parametrize("name", ["run.pt", "run"])
def test_a_checkpoint_of_ottava_train(unpack, name, monkeypatch):
    expected, restored, restore = unpack("runs")[name], {}, checkpoint.restore

    def watched(trainer, state):
        restore(trainer, state)
        restored.update(contents(trainer.model))

    monkeypatch.setattr(checkpoint, "restore", watched)
    assert main(f"train {expected['flags']} --resume {name} --save {name} --log log".split()) == 0
    assert_identical(restored, expected["model"])
    losses = [json.loads(line)["loss"] for line in Path("log").read_text().splitlines()]
    assert losses == pytest.approx(expected["losses"], rel=0.01)
