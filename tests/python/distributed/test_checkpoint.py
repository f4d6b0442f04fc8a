import copy
import os
import pickle
import signal
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import ottava
from distributed import ranks
from distributed.ranks import on_ranks
from distributed.support import assert_within, batch, full, mesh_of, mlp, train_step
from ottava.distributed import ColwiseParallel, RowwiseParallel, attach, load, save
from ottava.optim import AdamW
from reference import assert_identical


def build(device, how, seed=0, kind=AdamW):
    torch.manual_seed(seed)
    model = mlp(device, 32, 100, 32, 2, 32).bfloat16()
    ottava.convert(model, "delayed", weights="cached")
    if how in ("tp", "2d"):
        mesh = mesh_of(device, dist.get_world_size() // 2, 2)
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how in ("fsdp", "2d"):
        fully_shard(model, mesh=mesh["outer"] if how == "2d" else mesh_of(device))
    if how in ("ddp", "zero"):
        model = DDP(model)
    if how == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.01 + seed)
    else:
        optimizer = kind(model.parameters(), 0.01 + seed)
    if how != "alone":
        attach(model, optimizer)
    return model, optimizer


def train(model, optimizer, device, steps):
    for step in steps:
        train_step(model, optimizer, *batch(step, device, 8, 32))


def weights(model):
    return [full(value).cpu().clone() for value in model.state_dict().values()]


def save_with_torch(path, model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)


def load_with_torch(path, model, optimizer):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


WAYS = {"ottava": (save, load), "torch": (save_with_torch, load_with_torch)}


@pytest.mark.parametrize(
    ("how", "way"),
    [(how, "ottava") for how in ("fsdp", "2d", "zero")] + [("2d", "torch"), ("ddp", "torch")],
)
@on_ranks(4)
def test_a_resumed_run_is_the_same_bit_for_bit(device, tmp_path, how, way):
    write, read = WAYS[way]
    model, optimizer = build(device, how)
    train(model, optimizer, device, range(3))
    write(tmp_path, model, optimizer)
    train(model, optimizer, device, range(3, 6))

    resumed, resumed_optimizer = build(device, how, seed=1)
    read(tmp_path, resumed, resumed_optimizer)
    train(resumed, resumed_optimizer, device, range(3, 6))
    assert_identical(weights(resumed), weights(model))


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
@pytest.mark.parametrize("form", ["flattened", "whole", "from rank 0"])
@on_ranks(2)
def test_torchs_other_forms_of_state_dict_load_into_a_running_model(device, how, form):
    flat, on_first = form == "flattened", form == "from rank 0"
    options = {"flatten_optimizer_state_dict": flat, "full_state_dict": not flat}
    model, optimizer = build(device, how)
    train(model, optimizer, device, range(2))
    saving = StateDictOptions(**options, cpu_offload=on_first)
    saved = copy.deepcopy(get_state_dict(model, optimizer, options=saving))
    train(model, optimizer, device, [2])

    resumed, resumed_optimizer = build(device, how, seed=1)
    train(resumed, resumed_optimizer, device, [5])
    loading = StateDictOptions(**options, broadcast_from_rank0=on_first)
    set_model_state_dict(resumed, saved[0], options=loading)
    set_optimizer_state_dict(resumed, resumed_optimizer, saved[1], options=loading)
    train(resumed, resumed_optimizer, device, [2])
    assert_identical(weights(resumed), weights(model))


def moments(model, optimizer):
    """Whole, by the parameter's position; under a partition, only this rank's."""
    inner = getattr(optimizer, "optim", optimizer)
    saved = inner.torch_state_dict() if isinstance(inner, AdamW) else inner.state_dict()
    positions = {id(parameter): i for i, parameter in enumerate(model.parameters())}
    device = inner.param_groups[0]["params"][0].device
    return {
        (positions[id(parameter)], name): full(value.to(device)).cpu().float()
        for index, parameter in enumerate(inner.param_groups[0]["params"])
        for name, value in saved["state"][index].items()
    }


def train_and_save(device, path, way):
    model, optimizer = build(device, "fsdp")
    train(model, optimizer, device, range(3))
    WAYS[way][0](path / "run", model, optimizer)
    expected = weights(model), moments(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(expected, path / "expected")


def load_and_compare(device, path, way, how, kind=AdamW):
    model, optimizer = build(device, how, seed=1, kind=kind)
    WAYS[way][1](path / "run", model, optimizer)
    expected_weights, expected_moments = torch.load(path / "expected")
    assert_identical(weights(model), expected_weights)
    assert optimizer.param_groups[0]["lr"] == 0.01
    for key, found in moments(model, optimizer).items():
        assert_within(found, expected_moments[key], 0 if key[1] == "step" else 2**-4)
    train(model, optimizer, device, [3])


@pytest.mark.parametrize("way", WAYS)
def test_saved_on_two_ranks_and_loaded_on_others(device, tmp_path, way):
    arguments = {"device": device, "path": tmp_path, "way": way}
    ranks.run(2, train_and_save, **arguments)
    ranks.run(1, load_and_compare, **arguments, how="fsdp")
    ranks.run(3, load_and_compare, **arguments, how="fsdp")
    ranks.run(4, load_and_compare, **arguments, how="2d")
    if way == "ottava":
        ranks.run(3, load_and_compare, **arguments, how="zero")
        load_and_compare(**arguments, how="alone")
        load_and_compare(**arguments, how="alone", kind=torch.optim.AdamW)


@on_ranks(3)
def test_whole_state_dicts_load_into_shards(device):
    single, reference = build(device, "alone")
    train(single, reference, device, range(2))
    for saved in (reference.state_dict(), reference.torch_state_dict()):
        model, optimizer = build(device, "fsdp", seed=1)
        optimizer.load_state_dict(saved)
        expected = moments(single, reference)
        for key, found in moments(model, optimizer).items():
            assert_within(found, expected[key], 2**-4)

    model = ottava.convert(mlp("meta", 32, 100, 32, 2, 32).bfloat16(), "delayed", weights="cached")
    fully_shard(model, mesh=mesh_of(device))
    set_model_state_dict(model, single.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert ottava.weights.mode_of(model[0].weight._local_tensor) == "cached"
    x = batch(0, device, 8, 32)[0].bfloat16()
    assert_identical(model(x), single(x))


def save_twice_and_die(device, path):
    model, optimizer = build(device, "fsdp")
    save(path, model, optimizer, {"step": 0})
    train(model, optimizer, device, [0])
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    save(path, model, optimizer, {"step": 1})


def test_a_rank_killed_during_a_save_leaves_the_last_checkpoint(device, tmp_path):
    assert ranks.attempt(2, save_twice_and_die, device=device, path=tmp_path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["save-1", "save-2"]
    model, optimizer = build(device, "alone", seed=1)
    assert load(tmp_path, model, optimizer) == {"step": 0}
    assert_identical(weights(model), weights(build(device, "alone")[0]))

    (tmp_path / "notes.txt").touch()
    save(tmp_path, model, optimizer, {"step": 2})
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["notes.txt", "save-3"]
    assert load(tmp_path, model) == {"step": 2}


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(device, tmp_path):
    model, optimizer = build(device, "alone")
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load(tmp_path, model)
    save(tmp_path, build(device, "alone", seed=1)[0])
    before = weights(model)
    with pytest.raises(ValueError, match=r"has model\.0\.weight of shape \(100, 32\)"):
        load(tmp_path, mlp(device, 32, 99))
    with pytest.raises(ValueError, match=r"has no options\.0\.weight"):
        load(tmp_path, model, optimizer)
    for pattern in ("*/*.distcp", "*/.metadata"):
        (file,) = tmp_path.glob(pattern)
        os.truncate(file, file.stat().st_size // 2)
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path, model)
    assert_identical(weights(model), before)


def test_only_plain_values_are_saved_and_loaded(device, tmp_path):
    model, optimizer = build(device, "alone")
    optimizer.param_groups[0]["lr"] = np.float64(0.5)
    save(tmp_path, model, optimizer, {"seen": torch.arange(3)})
    with pytest.raises(TypeError, match="weights_only"):
        save(tmp_path, model, extra={"share": Fraction(1, 3)})
    model, optimizer = build(device, "alone")
    assert load(tmp_path, model, optimizer)["seen"].tolist() == [0, 1, 2]
    assert optimizer.param_groups[0]["lr"] == 0.5

    with torch.serialization.safe_globals([Fraction]):
        save(tmp_path, model, extra={"share": Fraction(1, 3)})
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path, model)
    (tmp_path / "save-2" / ".metadata").write_bytes(pickle.dumps(Fraction(1, 3)))
    with pytest.raises(ValueError, match="damaged") as refusal:
        load(tmp_path, model)
    assert "fractions.Fraction" in str(refusal.value.__cause__)


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(4)
def test_pipeline_stages_are_all_saved_or_refused(device, tmp_path, sharded):
    mesh = mesh_of(device, 2, 2)
    index = mesh["outer"].get_local_rank()

    def stage(name, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential()
        model.add_module(name, ottava.convert(mlp(device, 32, 33), weights="cached"))
        return fully_shard(model, mesh=mesh["inner"]) if sharded else model

    model, loaded = stage(str(index), index), stage(str(index), 9)
    save(tmp_path, model, AdamW(model.parameters()))
    with pytest.raises(ValueError, match=r"same\.0\.weight is another weight on rank 2"):
        save(tmp_path, stage("same", index))
    load(tmp_path, loaded, AdamW(loaded.parameters()))
    assert_identical(weights(loaded), weights(model))


def test_the_users_own_state_is_kept(device, tmp_path):
    model, optimizer = build(device, "alone")
    train(model, optimizer, device, [0])
    optimizer.state[model[0].weight]["average"] = torch.ones(3, device=device)
    optimizer.state["rounds"] = {"done": 2}
    save(tmp_path, model, optimizer)
    model, optimizer = build(device, "alone", seed=1)
    load(tmp_path, model, optimizer)
    assert_identical(optimizer.state[model[0].weight]["average"], torch.ones(3, device=device))
    assert optimizer.state["rounds"] == {"done": 2}
