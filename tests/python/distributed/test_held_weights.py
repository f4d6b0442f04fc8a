"""Collectives and DDP on cached and packed weights."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ottava
from distributed.ranks import on_ranks
from reference import assert_identical, error


def exchange(weight, t):
    rank = dist.get_rank()
    (dist.send if rank == 0 else dist.recv)(weight.data, 1 - rank)


COLLECTIVES = [
    lambda weight, t: dist.all_reduce(weight),
    lambda weight, t: dist.broadcast(weight.data, 1, async_op=True).wait(),
    lambda weight, t: dist.all_gather_into_tensor(weight.data, t),
    exchange,
]


@pytest.mark.parametrize("mode", ["cached", "packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_collectives_reach_the_next_forward(device, mode, dtype):
    torch.manual_seed(dist.get_rank())
    x, t = torch.randn(2, 12, 40, device=device, dtype=dtype)
    for collective in COLLECTIVES:
        twin = ottava.convert(nn.Linear(40, 24, False, device, dtype), "rowwise")
        layer = ottava.convert(nn.Linear(40, 24, False, device, dtype), "rowwise", weights=mode)
        layer.load_state_dict(twin.state_dict())
        layer(x)
        with torch.no_grad():
            collective(layer.weight, t)
            collective(twin.weight, t)
        y = layer(x)
        assert error(layer.weight, twin.weight) < 2**-10
        twin.to(layer.state_dict()["weight"].dtype).load_state_dict(layer.state_dict())
        assert torch.equal(y, twin(x))


def on_each_rank(model):
    states = [None, None]
    dist.all_gather_object(states, {key: v.cpu() for key, v in model.state_dict().items()})
    return states


@pytest.mark.parametrize("mode", ["cached", "packed"])
@pytest.mark.parametrize("layers", [1, 3])  # DDP sends a lone tensor as it is, and several as one
@on_ranks(2)
def test_ddp_broadcasts_every_bit_and_replicas_stay_equal(device, mode, layers):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(nn.Linear(40, 40, layers > 1, device) for _ in range(layers)))
    model[1:2].requires_grad_(False)
    ottava.convert(model, weights=mode).bfloat16()  # a packed weight keeps its 12 bits
    x = torch.randn(4, 40, device=device).bfloat16()
    model(x)
    first, held = on_each_rank(model)[0], [layer.bytes for layer in ottava.summary(model).layers]
    replica = nn.parallel.DistributedDataParallel(model)
    assert_identical(on_each_rank(model), [first, first])
    assert [layer.bytes for layer in ottava.summary(model).layers] == held
    for optimizer in (torch.optim.SGD, ottava.optim.AdamW):
        replica(x).sum().backward()
        optimizer(model.parameters(), 1e-3).step()
    assert_identical(*on_each_rank(model))
    assert not torch.equal(on_each_rank(model)[0]["0.weight"], first["0.weight"])
