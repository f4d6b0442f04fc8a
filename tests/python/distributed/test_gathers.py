"""FSDP2's gathers when ranks do different things, or FSDP2 changes the shards."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import ottava
from distributed.ranks import on_ranks
from distributed.support import Traffic, mesh_of, mlp, twins
from distributed.test_fsdp import assert_same_pass, rescale, run, sharded_and_single
from ottava.distributed import attach
from ottava.distributed.fsdp import rendezvous
from ottava.distributed.fsdp.units import Unit
from reference import assert_identical


class Routed(nn.Sequential):
    """Runs the layers in `route`, which may differ between ranks."""

    route, recomputed = (), False

    def forward(self, x):
        return checkpoint(self.along, x, use_reentrant=False) if self.recomputed else self.along(x)

    def along(self, x):
        for index in self.route:
            x = self[index](x)
        return x.tanh()


@pytest.mark.parametrize("how", ["frozen", "not resharded", "accumulating", "reordered"])
@on_ranks(2)
def test_ranks_may_run_different_layers(device, how):
    block = Routed(*(nn.Linear(32, 32, device=device) for _ in range(2)))
    block.recomputed = how != "not resharded"
    block.requires_grad_(how in ("accumulating", "reordered"))
    models = sharded_and_single(
        nn.Sequential(block), "rowwise", mesh_of(device), reshard_after_forward=block.recomputed
    )
    routes = {"reordered": [(0, 1), (1, 0)], "accumulating": [(0,), (1,)]}.get(how, [(0, 1), ()])
    x = torch.randn(4, 32, device=device)
    for step in range(2):
        models[0].set_requires_gradient_sync(how != "accumulating" or step == 1)
        for model in models:
            model[0].route = routes[(step + dist.get_rank()) % 2]
        assert_identical(run(models[0], x), run(models[1], x))


def impatient():
    return mock.patch.object(rendezvous, "_SHARE_OF_TIMEOUT", 0.0005)


@on_ranks(2)
def test_a_gathered_weight_is_read_by_all_ranks_or_refused(device):
    model, single = twins(nn.Sequential(*(nn.Linear(32, 32, device=device) for _ in range(2))))
    fully_shard(ottava.convert(model, weights="cached"), mesh=mesh_of(device))
    x, rank = torch.randn(4, 32, device=device), dist.get_rank()
    with torch.no_grad():
        expected = model(x)
        with impatient(), Traffic() as traffic:
            with pytest.raises(RuntimeError, match="Read it on every rank"):
                model[rank].weight.norm()
            if rank == 0:  # the weight that rank 1 does not ask for, however late it is
                with pytest.raises(RuntimeError, match="Read it on every rank"):
                    model[0].weight.norm()
        assert not traffic.calls
        dist.barrier()
        assert_identical(model[1].weight + 0, single[1].weight + 0)

        model.reshard()
        assert_identical(model(x), expected)
        if rank == 1:  # what all have read once now travels with the codes
            assert_identical(model[1].weight + 0, single[1].weight + 0)


@on_ranks(3)
def test_ranks_meet_once_also_after_uneven_sends(device):
    model, single = twins(nn.Sequential(nn.Linear(32, 32, device=device)))
    fully_shard(ottava.convert(model, weights="cached"), mesh=mesh_of(device))
    x, rank = torch.randn(4, 32, device=device), dist.get_rank()
    if rank == 0:
        dist.send(x, 1)
    elif rank == 1:
        dist.recv(x, 0)
    with mock.patch.object(rendezvous, "_meet", wraps=rendezvous._meet) as meet:
        for reads in (False, True, True):
            y = model(x)
            if reads:
                assert_identical(model[0].weight.detach() + 0, single[0].weight.detach())
            y.sum().backward()
            assert meet.call_count == reads


@on_ranks(2)
def test_a_rank_that_recomputes_alone_is_refused(device):
    block = Routed(nn.Linear(32, 32, device=device))
    block.route = (0,)
    model, _ = sharded_and_single(nn.Sequential(block), "rowwise", mesh_of(device))
    x, errors = torch.randn(4, 32, device=device, requires_grad=True), []

    def recompute(_):
        try:
            block.along(x.detach())
        except RuntimeError as error:
            errors.append(str(error))

    hook = block[0].register_forward_hook(lambda _, __, y: y.register_hook(recompute) and None)
    if dist.get_rank() == 1:
        hook.remove()
    with impatient():
        run(model, x)
    assert ['gather="all"' in error for error in errors] == [True] * (dist.get_rank() == 0)


@on_ranks(2)
def test_a_unit_that_is_not_resharded_takes_one_collective_from_the_start(device):
    model, single = twins(ottava.convert(mlp(device, 32, 33, 32), "mxfp8", weights="cached"))
    attach(fully_shard(model, mesh=mesh_of(device)))
    x = torch.randn(4, 32, device=device)
    with Traffic() as traffic:
        found = run(model, x)
    assert_identical(found, run(single, x))
    assert (len(traffic.of("allreduce")), len(traffic.of("allgather"))) == (1, 1)


@on_ranks(2)
def test_uneven_shards_load_a_state_dict_in_the_middle_of_a_run(device):
    """FSDP2 then pads the last rank's shard anew, and leaves the others."""
    models = sharded_and_single(mlp(device, 32, 33, 32), "tensorwise", mesh_of(device))
    attach(models[0])
    x = torch.randn(4, 32, device=device)
    saved = [copy.deepcopy(model.state_dict()) for model in models]
    for _ in range(2):
        rescale(*models)
        assert_same_pass(*models, x)
        for model, state in zip(models, saved, strict=True):
            model.load_state_dict(state)
        assert_same_pass(*models, x)


@on_ranks(2)
def test_gathers_wait_for_casts_that_follow_the_optimizers_event(device):
    model, single = sharded_and_single(mlp(device, 256, 256), "blockwise", mesh_of(device))
    attach(model)
    for _ in range(3):
        assert_same_pass(model, single, torch.randn(4, 256, device=device))
        rescale(model, single)
        model.set_post_optim_event(torch.get_device_module(device).current_stream().record_event())


@on_ranks(2)
def test_a_shard_of_zeros_leaves_the_scales_to_the_others(device, recipe):
    layers = mlp(device, 32, 32)
    layers[0].weight.data.mul_(1e-9)[16:] = 0
    layers[0].bias.data.zero_()
    model, single = sharded_and_single(layers, recipe, mesh_of(device))
    assert_same_pass(model, single, torch.randn(4, 32, device=device))


@on_ranks(2)
def test_replicated_parameters_are_not_taken_for_shards(device):
    model, single = twins(ottava.convert(mlp(device, 32, 33, 32), "rowwise", weights="cached"))
    attach(replicate(model, mesh=init_device_mesh(device.type, (2,), mesh_dim_names=("copies",))))
    for _ in range(2):
        assert_same_pass(model, single, torch.randn(4, 32, device=device))
        rescale(model, single)


@on_ranks(4)
def test_resharding_to_fewer_ranks_is_refused(device):
    layers = mlp(device, 32, 32)
    model, _ = sharded_and_single(layers, "tensorwise", mesh_of(device), reshard_after_forward=2)
    with pytest.raises(ValueError, match="no number for reshard_after_forward"):
        model(torch.ones(32, device=device))


@on_ranks(2)
def test_a_discarded_model_may_be_collected_during_anothers_first_gather(device):
    def sharded():
        layer = ottava.convert(torch.nn.Linear(32, 32, device=device), weights="cached")
        return fully_shard(layer, mesh=mesh_of(device))

    def collecting(unit, weights=Unit.weights):
        gc.collect()
        return weights(unit)

    discarded, model = [sharded()], sharded()
    gc.collect()  # what survives this waits for the next full collection
    discarded.clear()
    with mock.patch.object(Unit, "weights", collecting):
        assert model(torch.ones(3, 32, device=device)).isfinite().all()
