"""What `save` and `load` do to the files in a folder, and to memory."""

import errno
import os
import random
import shutil
import tarfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

import ottava
from distributed.ranks import on_ranks
from distributed.support import batch, mesh_of, mlp, train_step
from limits import files_up_to
from ottava.distributed import load, save
from ottava.distributed.checkpoint import storage
from ottava.optim import AdamW
from reference import assert_identical


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "v1" / "folder.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "sharded"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_save_removes_only_what_it_wrote(device, version_1):
    root, model = version_1, mlp(device, 8, 8)
    shutil.copytree(root / "save-1", root / "save-2")
    save(root, model)
    assert names_in(root) == ["save-2", "save-3"]
    shutil.copytree(root / "save-3", root / "save-4")
    save(root / "save-5", model)
    (root / "save-6").mkdir()
    (root / "save-7").write_text("a file")
    (root / "save-8").symlink_to(root / "save-4")
    dcp.save({"weight": torch.ones(3)}, checkpoint_id=root / "save-9")
    own = files_in(root / "save-3")
    (root / "save-3" / "notes.txt").write_text("kept")
    others = {path: content for path, content in files_in(root).items() if path not in own}

    save(root, model, extra={"step": 1})
    new = files_in(root / "save-10")
    assert files_in(root) == others | new
    assert (root / "save-6").is_dir()
    dcp.save({"weight": torch.ones(3)}, checkpoint_id=root / "save-11")
    assert load(root, model) == {"step": 1}


@contextmanager
def flipped(file, generator):
    content = file.read_bytes()
    damaged = bytearray(content)
    damaged[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    file.write_bytes(damaged)
    yield
    file.write_bytes(content)


def test_any_flipped_bit_is_refused_and_changes_nothing(device, tmp_path):
    model, other = mlp(device, 8, 8), mlp(device, 8, 8)
    optimizer, other_optimizer = AdamW(model.parameters()), AdamW(other.parameters(), 0.5)
    train_step(model, optimizer, *batch(0, device, 4, 8))
    save(tmp_path, model, optimizer)
    before, generator = other[0].weight.clone(), random.Random(0)
    for file in [*tmp_path.glob("*/*.distcp"), *tmp_path.glob("*/.metadata")] * 60:
        with flipped(file, generator), pytest.raises(ValueError, match="damaged"):
            load(tmp_path, other, other_optimizer)
    assert_identical(other[0].weight, before)
    assert other_optimizer.param_groups[0]["lr"] == 0.5


def test_a_flipped_weight_is_refused_in_version_1_too(device, version_1):
    weight = torch.load(version_1.parent / "expected.pt")["model"]["0.weight"]
    file = version_1 / "save-1" / "__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[content.index(weight[0].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load(version_1, mlp(device, 8, 12, 8))


@on_ranks(2)
def test_a_full_disk_on_one_rank_raises_on_all_and_leaves_nothing(device, tmp_path):
    model = fully_shard(mlp(device, 256, 256), mesh=mesh_of(device))
    save(tmp_path, model, extra={"step": 1})
    before = files_in(tmp_path)
    with (
        files_up_to(100_000) if dist.get_rank() == 1 else nullcontext(),
        pytest.raises(OSError, match=os.strerror(errno.EFBIG)),
    ):
        save(tmp_path, model, extra={"step": 2})
    assert names_in(tmp_path) == ["save-1"]
    assert files_in(tmp_path) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_weights_in_many_pieces_load_here_and_through_pytorch(device, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PIECE_ELEMENTS", 20)
    model, other = (
        torch.nn.Sequential(mlp(device, 7, 33), torch.nn.BatchNorm1d(33, device=device))
        for _ in range(2)
    )
    model(torch.randn(4, 7, device=device))
    save(tmp_path, model)
    load(tmp_path, other)
    assert_identical(other.state_dict(), model.state_dict())
    flat = {f"model.{key}": torch.zeros_like(value) for key, value in model.state_dict().items()}
    dcp.load(flat, checkpoint_id=tmp_path / "save-1")
    assert_identical(list(flat.values()), list(model.state_dict().values()))


def peak_of(build, action, path):
    """The most bytes of host tensors that the action adds to those of `build` at any time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        held = build()
        with torch.profiler.record_function("measured"):
            action(path, *held)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "measured")
    now = peak = 0
    for event in events:
        if event.name() == "[memory]" and event.start_ns() >= start:
            now += event.nbytes()
            peak = max(peak, now)
    return peak


@pytest.mark.parametrize("weights", ["packed", "cached"])
@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
@on_ranks(2)
def test_saving_and_loading_take_two_bytes_a_parameter_at_most(device, tmp_path, weights, kind):
    def build():
        model = ottava.convert(mlp(device, *[256] * 17, bias=False).bfloat16(), weights=weights)
        if weights == "cached":
            fully_shard(model, mesh=mesh_of(device))
        optimizer = kind(model.parameters())
        train_step(model, optimizer, *batch(0, device, 4, 256))
        return model, optimizer

    own = 16 * 256**2 // (2 if weights == "cached" else 1)
    for action in (save, load):
        peak = peak_of(build, action, tmp_path)
        assert peak <= 2 * own, f"{action.__name__} took {peak / own:.2f} bytes a parameter"
