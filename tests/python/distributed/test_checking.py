"""ottava.check under FSDP2 and tensor parallelism."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import ottava
from distributed.ranks import on_ranks
from distributed.support import batch, full, mesh_of, mlp, own, train_step
from ottava.distributed import ColwiseParallel, RowwiseParallel
from ottava.weights import Float8Weight
from reference import assert_identical


def train(model, device, split):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ottava.distributed.attach(model, optimizer)
    for step in range(2):
        x, target = batch(step, device, 256, 128)
        if split:  # the ranks' amaxes differ
            x, target = own(x) * (1 + dist.get_rank()), own(target)
        train_step(model, optimizer, x, target)
    return [full(parameter).detach() for parameter in model.parameters()]


def assert_checked_and_unchanged(make, device, split=True, recipes=ottava.RECIPES):
    for recipe in recipes:
        torch.manual_seed(0)
        expected = train(make(recipe), device, split)
        torch.manual_seed(0)
        model = make(recipe)
        with ottava.check(model, "bf16") as checked:
            assert_identical(train(model, device, split), expected)
        assert (checked.report().unseen_layers, checked.report().unchecked_calls) == ((), 0)
        rows = checked.report().products
        assert {(row.layer, row.product) for row in rows} == {
            *((layer, product) for layer in "02" for product in ("output", "grad_weight")),
            ("2", "grad_input"),
        }
        assert all(row.relative_error < 0.2 for row in rows), checked.report()
        assert {row.layer for row in checked.report().operands if row.operand == "weight"} == {
            *"02"
        }


@pytest.mark.parametrize("weights", ["plain", "cached"])
@on_ranks(2)
def test_sharded_layers_are_checked(device, weights):
    def make(recipe):
        model = ottava.convert(mlp(device, 128, 256, 128), recipe, weights=weights)
        fully_shard(model[0], mesh=mesh_of(device))
        return fully_shard(model, mesh=mesh_of(device))

    assert_checked_and_unchanged(make, device)


@pytest.mark.parametrize("weights", ["plain", "cached"])
@on_ranks(2)
def test_compiled_sharded_layers_are_checked(device, weights):
    def make(recipe):
        model = ottava.convert(mlp(device, 128, 256, 128), recipe, weights=weights)
        for i in (0, 2):
            model[i] = torch.compile(model[i], backend="aot_eager", fullgraph=True)
            fully_shard(model[i], mesh=mesh_of(device))
        return fully_shard(model, mesh=mesh_of(device))

    assert_checked_and_unchanged(make, device, recipes=["rowwise"])


@on_ranks(2)
def test_the_cast_of_an_offloaded_shard_is_checked(device):
    def make(recipe):
        model = ottava.convert(mlp(device, 128, 256, 128), recipe, weights="cached")
        policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        return fully_shard(model, mesh=mesh_of(device), offload_policy=policy)

    # FSDP2 copies the shard to the device, which a CPU would not do by itself.
    def from_a_copy(weight, mesh, shape, stride, module, policy):
        copy = type(weight)(weight.store.copied(torch.clone), weight.dtype)
        return gather(copy, mesh, shape, stride, module, policy)

    gather = Float8Weight.fsdp_pre_all_gather
    with mock.patch.object(Float8Weight, "fsdp_pre_all_gather", from_a_copy):
        assert_checked_and_unchanged(make, device, recipes=["tensorwise", "rowwise"])


@on_ranks(2)
def test_shards_that_need_no_new_cast_raise_no_alarm(device):
    for recipe in ottava.RECIPES:
        model = ottava.convert(mlp(device, 128, 256, 128), recipe, weights="cached")
        fully_shard(model, mesh=mesh_of(device))
        x, dy = batch(0, device, 256, 128)
        with ottava.check(model) as checked:
            for _ in range(2):
                model(x).backward(dy)
                model.reshard()
        assert {row.calls for row in checked.report().products} == {2}


@on_ranks(2)
def test_an_overflow_on_one_rank_is_no_fault_of_the_other(device):
    for recipe in ottava.RECIPES:
        model = ottava.convert(mlp(device, 128, 256, 128), recipe)
        plan = {
            "0": ColwiseParallel(input_layouts=Shard(0)),
            "2": RowwiseParallel(output_layouts=Shard(0)),
        }
        parallelize_module(model, mesh_of(device), plan)
        x, dy = map(own, batch(0, device, 256, 128))
        if dist.get_rank() == 1:
            dy[3, 5] = torch.inf
        with ottava.check(model, scaler=torch.amp.GradScaler(device.type)) as checked:
            model(x).backward(dy)
        assert any(row.overflows for row in checked.report().products)


@pytest.mark.parametrize("by_tokens", [False, True])
@on_ranks(2)
def test_split_layers_are_checked(device, by_tokens):
    def make(recipe):
        layout = Shard(0) if by_tokens else None
        plan = {
            "0": ColwiseParallel(input_layouts=layout),
            "2": RowwiseParallel(output_layouts=layout),
        }
        model = ottava.convert(mlp(device, 128, 256, 128), recipe)
        return parallelize_module(model, mesh_of(device), plan)

    assert_checked_and_unchanged(make, device, split=by_tokens)
