"""ottava.check under FSDP2 and tensor parallelism."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import ottava
from distributed.ranks import on_ranks
from distributed.support import batch, full, mesh_of, mlp, own, train_step
from ottava.distributed import ColwiseParallel, RowwiseParallel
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


def assert_checked_and_unchanged(make, device, split=True):
    for recipe in ottava.RECIPES:
        torch.manual_seed(0)
        expected = train(make(recipe), device, split)
        torch.manual_seed(0)
        model = make(recipe)
        with ottava.check(model, "bf16") as checked:
            assert_identical(train(model, device, split), expected)
        rows = checked.report().products
        assert {(row.layer, row.product) for row in rows} == {
            *((layer, product) for layer in "02" for product in ("output", "grad_weight")),
            ("2", "grad_input"),
        }
        assert all(row.relative_error < 0.2 for row in rows), checked.report()


@pytest.mark.parametrize("weights", ["plain", "cached"])
@on_ranks(2)
def test_sharded_layers_are_checked(device, weights):
    def make(recipe):
        model = ottava.convert(mlp(device, 128, 256, 128), recipe, weights=weights)
        fully_shard(model[0], mesh=mesh_of(device))
        return fully_shard(model, mesh=mesh_of(device))

    assert_checked_and_unchanged(make, device)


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
