"""Gradients that FSDP2 and DDP reduce in fp16."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from distributed.ranks import on_ranks
from distributed.support import Traffic, assert_replicated, assert_within, full, mesh_of
from ottava._torch.process_groups import reachable
from ottava.distributed import attach
from ottava.optim import AdamW


def attached(model):
    optimizer = AdamW(model.parameters(), grads="fp16")
    attach(model, optimizer)
    return optimizer


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
@on_ranks(4)
def test_hsdp_sends_two_bytes_between_replicas(device, shape, size):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = nn.Linear(96, 64, bias=False, device=device)
    optimizer = attached(fully_shard(model, mesh=mesh_of(device, *shape), mp_policy=policy))
    x = torch.arange(1.0, 5.0, device=device)[:, None].expand(4, 96)
    for last in (False, True):
        model.set_requires_all_reduce(last)
        with Traffic() as traffic:
            (size * model(x[dist.get_rank()]).float()).sum().backward()
    *_, (_, _, exponents), (_, dtype, sent) = traffic.of("allreduce")
    assert dtype == torch.float16
    assert exponents + sent <= 2.01 * 96 * 64 / shape[1]
    assert_within(model.weight.grad, 2 * size * x.mean(0).double().expand(64, -1), 5e-3)
    optimizer.step()
    assert_replicated(full(model.weight))


@pytest.mark.parametrize("factor", [1.0, 1e9])
@on_ranks(2)
def test_a_divide_factor_is_applied_outside_fp16(device, factor):
    model = fully_shard(nn.Linear(32, 8, device=device), mesh=mesh_of(device))
    _optimizer = attached(model)
    model.set_gradient_divide_factor(factor)
    x = torch.randn(32, device=device)
    model(x).sum().backward()
    assert_within(model.weight.grad, 2 / factor * x.expand(8, -1), 1e-3)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_one_ranks_zero_gradient_leaves_the_others_tiny_one_whole(device, wrapper):
    model = nn.Linear(32, 8, device=device)
    model = DDP(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh_of(device))
    _optimizer = attached(model)
    x = torch.randn(32, device=device)
    (1e-12 * dist.get_rank() * model(x)).sum().backward()
    assert_within(next(model.parameters()).grad, 0.5e-12 * x.expand(8, -1), 1e-3)


@on_ranks(2)
def test_a_users_all_reduce_hook_gets_the_reduction_that_it_asks_for(device):
    model = fully_shard(nn.Linear(4, 2, bias=False, device=device), mesh=mesh_of(device))
    _optimizer = attached(model)
    model.set_all_reduce_hook(lambda shard: dist.all_reduce(shard, dist.ReduceOp.MAX))
    model(torch.ones(4, device=device)).backward(torch.tensor([1.0, 3.0], device=device))
    assert_within(model.weight.grad, torch.full((2, 4), 3.0, device=device), 0)


def test_host_values_move_to_a_device_that_the_group_serves():
    values, devices = torch.ones(2, device="cpu"), [torch.device("meta")]
    assert reachable(values, SimpleNamespace(_device_types=devices)).is_meta
    assert reachable(values, SimpleNamespace(_device_types=[*devices, values.device])) is values
