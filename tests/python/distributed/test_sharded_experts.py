import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ottava
from distributed.ranks import on_ranks
from distributed.support import Traffic, assert_within, mesh_of, twins
from ottava.experts import Experts
from reference import assert_identical


@pytest.mark.parametrize("count", [2, 5])
@on_ranks(3)
def test_fsdp_gathers_experts_in_fp8(device, recipe, count):
    sharded, single = twins(Experts(count, 48, 40, device=device, recipe=recipe))
    ottava.convert(sharded, recipe, weights="cached")
    fully_shard(sharded, mesh=mesh_of(device), reshard_after_forward=True)
    weights, choices = torch.rand(30, count, device=device).topk(2)
    x, dy = torch.randn(2, 30, 48, device=device)

    def run(experts):
        tokens = x.clone().requires_grad_()
        y = experts(tokens, choices, weights)
        y.backward(dy)
        return y.detach(), tokens.grad

    for _ in range(2):
        with Traffic() as traffic:
            results = run(sharded)
        assert_identical(results, run(single))
        # Beside the codes travel only scales, which are far fewer than the weights.
        floats = sum(size for _, dtype, size in traffic.of("allgather") if dtype != torch.uint8)
        assert floats < single.down_proj.nbytes / 2
        assert any(dtype == torch.uint8 for _, dtype, _ in traffic.of("allgather"))
        for found, expected in zip(sharded.parameters(), single.parameters(), strict=True):
            assert_within(found.grad, expected.grad, 1e-6)
            with torch.no_grad():
                found.mul_(1.5)
                expected.mul_(1.5)
