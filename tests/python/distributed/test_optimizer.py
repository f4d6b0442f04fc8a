import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import ottava
from distributed.ranks import on_ranks
from distributed.support import (
    Traffic,
    assert_replicated,
    assert_within,
    batch,
    full,
    mesh_of,
    mlp,
    own,
    train_step,
    twins,
)
from ottava.distributed import ColwiseParallel, RowwiseParallel, attach
from ottava.optim import AdamW
from reference import assert_identical


def assert_tracks(model, optimizer, single, reference, device, rtol):
    """Twenty steps, each rank on its part of the batch."""
    losses = []
    for step in range(20):
        x, target = batch(step % 2, device, 48, 32)
        loss = train_step(model, optimizer, own(x), own(target))
        dist.all_reduce(loss)
        losses.append([loss / dist.get_world_size(), train_step(single, reference, x, target)])
    found, expected = torch.tensor(losses).t()
    assert expected[-1] < 0.5 * expected[1]
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("weights", ottava.weights.MODES)
@on_ranks(3)
def test_ddp_replicas_stay_identical_and_track_one_process(device, weights, zero):
    model, single = twins(mlp(device, 32, 64, 32).bfloat16())
    for module in (model, single):
        ottava.convert(module, "delayed", weights=weights)
    options = {"lr": 0.01, "max_grad_norm": 0.1, "grads": "fp16"}
    model = DDP(model)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW, **options)
    else:
        optimizer = AdamW(model.parameters(), **options)
    attach(model, optimizer)
    torch.manual_seed(dist.get_rank())
    assert_tracks(model, optimizer, single, AdamW(single.parameters(), **options), device, 0.05)
    for value in model.state_dict().values():
        assert_replicated(value.to(device))


@on_ranks(2)
def test_replicas_may_list_their_parameters_in_any_order(device):
    model = DDP(mlp(device, 32, 64, 32).bfloat16())
    optimizer = AdamW(list(model.parameters())[:: 1 - 2 * dist.get_rank()], 1e-4, max_grad_norm=0.1)
    for step in range(10):
        train_step(model, optimizer, *map(own, batch(step, device, 8, 32)))
    for value in model.state_dict().values():
        assert_replicated(value)


@on_ranks(2)
def test_parameters_may_be_sharded_after_the_optimizer_is_made(device):
    """Accelerate does so, and then the moments of a shard are edited by name."""
    model, single = twins(mlp(device, 32, 33, 32))
    optimizer = AdamW(model.parameters(), states="fp32")
    reference = torch.optim.AdamW(single.parameters())
    unsharded = weakref.ref(model[0].weight)
    fully_shard(model, mesh=mesh_of(device))
    optimizer.param_groups[0]["params"] = list(model.parameters())
    gc.collect()
    assert unsharded() is None
    get_optimizer_state_dict(model, optimizer)  # whose step on zeros must not count
    for step in range(3):
        x, target = batch(step, device, 8, 32)
        train_step(model, optimizer, own(x), own(target))
        train_step(single, reference, x, target)
        for each, its_optimizer in ((model, optimizer), (single, reference)):
            its_optimizer.state[each[0].weight]["exp_avg"].mul_(-1)
    for found, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert_within(found, expected, 1e-5)
    assert len(optimizer.state_dict()["state"]) == 4


@on_ranks(3)
def test_a_partition_changes_no_bit_even_without_attach(device):
    """One rank gets no parameter."""
    model, single = twins(mlp(device, 32, 32).bfloat16())
    options = {"lr": 0.01, "max_grad_norm": 0.01}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW, **options)
    reference = AdamW(single.parameters(), **options)
    for step in range(3):
        train_step(model, optimizer, *batch(step, device, 8, 32))
        train_step(single, reference, *batch(step, device, 8, 32))
    assert_identical(optimizer.optim.grad_norm, reference.grad_norm)
    assert_identical(model.state_dict(), single.state_dict())


@pytest.mark.parametrize("zero", [False, True])
@on_ranks(3)
def test_delayed_scaling_takes_one_all_reduce_a_step(device, zero):
    model = DDP(ottava.convert(mlp(device, 8, 8, 8, bias=False), "delayed"))
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, optimizer)
    for step in (1, 2):
        model(torch.full((2, 8), step * 10.0 ** dist.get_rank(), device=device)).sum().backward()
        with Traffic() as traffic:
            optimizer.step()
        assert len(traffic.of("allreduce")) == 1
    assert model.module[0].scale_state[0, :5].tolist() == [0, 200, 200, 100, 0]


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2)
def test_no_sync_and_evaluation_on_one_rank(device, as_view):
    layers = ottava.convert(mlp(device, 32, 16, 32), "delayed", weights="cached")
    model = DDP(layers, gradient_as_bucket_view=as_view)
    optimizer = AdamW(model.parameters(), grads="fp16")
    attach(model, optimizer)
    attach(model, optimizer)
    for step in range(3):
        x, target = batch(2 * step + dist.get_rank(), device, 8, 32)
        with model.no_sync():
            model(100 * x).square().mean().backward()
        train_step(model, optimizer, x, target)
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(1000 * x)
    for value in model.state_dict().values():
        assert_replicated(value)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@on_ranks(3)
def test_fp16_gradients_take_two_bytes_and_never_overflow(device, wrapper, size):
    model = nn.Linear(96, 64, device=device)
    model = DDP(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh_of(device))
    optimizer = AdamW(model.parameters(), grads="fp16")
    attach(model, optimizer)
    # The ranks' gradients have one sign and nearly one size, so their sum is as large as can be.
    x = 1.9 + torch.rand(3, 1, 96, device=device) / 10
    for _ in range(2):
        loss = size * model(x[dist.get_rank()]).sum()
        with Traffic() as traffic:
            loss.backward()
    (_, exponent_dtype, exponents), (_, dtype, sent) = traffic.of("reduce")
    assert (exponent_dtype, dtype) == (torch.uint8, torch.float16)
    assert exponents + sent <= 2.01 * (97 * (64 if wrapper == "ddp" else 66))
    gradient = next(model.parameters()).grad
    assert getattr(gradient, "_local_tensor", gradient).payload.dtype == torch.float16
    assert_within(gradient, 2 * size * x.mean(0).double().expand(64, -1), 1e-3)


@pytest.mark.parametrize("how", ["fsdp", "hsdp", "offload"])
@on_ranks(4)
def test_fp32_states_on_shards_follow_torchs_adamw(device, how):
    model, single = twins(mlp(device, 32, 2, 33, 32))
    options = (
        {"offload_policy": CPUOffloadPolicy(device.type == "cuda")} if how == "offload" else {}
    )
    fully_shard(model, mesh=mesh_of(device, 2, 2) if how == "hsdp" else mesh_of(device), **options)
    optimizer = AdamW(model.parameters(), 0.01, states="fp32", max_grad_norm=0.05)
    reference = torch.optim.AdamW(single.parameters(), 0.01)
    for step in range(5):
        x, target = batch(step, device, 16, 32)
        train_step(model, optimizer, own(x), own(target))
        (single(x) - target).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(single.parameters(), 0.05)
        reference.step()
        reference.zero_grad()
        assert norm > 0.05
        assert_within(optimizer.grad_norm, norm, 1e-5)
    for found, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert_within(found.to(device), expected, 1e-5)


@on_ranks(3)
def test_the_whole_stack_under_fsdp(device):
    model, single = twins(ottava.convert(mlp(device, 32, 100, 32), "mxfp8", weights="cached"))
    fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
    options = {"lr": 0.01, "max_grad_norm": 0.1, "grads": "fp16"}
    optimizer = AdamW(model.parameters(), **options)
    attach(model, optimizer)
    assert_tracks(model, optimizer, single, AdamW(single.parameters(), **options), device, 0.05)
    weight = model[0].weight
    assert optimizer.state[weight]["moments"].nbytes <= 2.3 * weight.to_local().numel()


@on_ranks(4)
def test_hsdp_replicas_round_alike_and_shards_do_not(device):
    mesh = mesh_of(device, 2, 2)
    model = nn.Linear(256, 2, bias=False, device=device, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    model, single = twins(model)
    fully_shard(model, mesh=mesh)
    for module in (model, single):
        module(torch.ones(256, device=device, dtype=torch.bfloat16)).sum().backward()
        AdamW(module.parameters(), 2e-3).step()
    assert_identical(full(model.weight), single.weight)
    assert not torch.equal(*single.weight)


@on_ranks(3)
def test_one_shards_infinity_skips_the_step_everywhere(device):
    model = fully_shard(mlp(device, 8, 9), mesh=mesh_of(device))
    optimizer = AdamW(model.parameters())
    before = copy.deepcopy(model.state_dict())
    model(torch.ones(8, device=device)).sum().backward()
    if dist.get_rank() == 2:
        model[0].bias.grad.to_local()[0] = torch.inf
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(*({k: full(v) for k, v in s.items()} for s in (model.state_dict(), before)))


@pytest.mark.parametrize("grads", [None, "fp16"])
@pytest.mark.parametrize("with_fsdp", [False, True])
@on_ranks(4)
def test_norms_under_sequence_parallelism_count_once(device, with_fsdp, grads):
    mesh = mesh_of(device, 2, 2)
    model, single = twins(nn.Sequential(nn.LayerNorm(32, device=device), *mlp(device, 32, 64, 32)))
    plan = {
        "0": SequenceParallel(use_local_output=True),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, mesh["inner"], plan)
    if with_fsdp:
        fully_shard(model, mesh=mesh["outer"])
    optimizers = [AdamW(m.parameters(), 0.01, states="fp32", grads=grads) for m in (model, single)]
    attach(model, optimizers[0])
    for step in range(3):
        for micro_batch in range(2):
            x = batch(2 * step + micro_batch, device, 2, 8, 32)[0]
            model(own(x, 1, mesh["inner"])).square().sum().backward()
            single(x).square().sum().backward()
        with Traffic() as traffic:
            optimizers[0].step()
        optimizers[1].step()
        assert_within(optimizers[0].grad_norm, optimizers[1].grad_norm, 1e-3)
        assert_within(model[0].weight.grad, single[0].weight.grad, 2e-3)
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert_replicated(full(model[0].weight))
    if grads and not with_fsdp:
        assert (torch.float16, 2 * 2 * 32) in [call[1:] for call in traffic.calls]


@pytest.mark.parametrize("grads", [None, "fp16"])
@on_ranks(4)
def test_pipeline_stages_share_a_norm_and_a_tied_weight_but_no_scales(device, grads):
    mesh = mesh_of(device, 2, 2)
    stage, pipeline = mesh["outer"].get_local_rank(), mesh["outer"]
    tied = nn.Linear(32, 32, bias=False, device=device, dtype=torch.bfloat16)
    others = [mlp(device, 32, 32, 32).bfloat16(), mlp(device, 32, 32).bfloat16()]
    stages = [nn.Sequential(tied, others[0]), nn.Sequential(others[1], tied)]
    whole = ottava.convert(nn.ModuleList(stages), "delayed")
    model = copy.deepcopy(whole[stage])
    weight = model[stage].weight
    optimizer = AdamW(model.parameters(), grads=grads, max_grad_norm=1.0)
    attach(model, optimizer, mesh["inner"], stages=pipeline, summed={weight: pipeline})

    x = batch(0, device, 8, 32)[0].bfloat16()
    for index, module in [(stage, model), *enumerate(whole)]:
        module(x * (1 + 9 * index)).float().square().sum().backward()
    optimizer.step()
    norm = torch.cat([p.grad.float().flatten() for p in whole.parameters()]).norm()
    assert_within(optimizer.grad_norm, norm, 3e-3)
    assert_within(weight.grad, tied.weight.grad, 1e-2)
    assert_replicated(weight)
    first = model[0] if stage == 0 else model[0][0]
    assert first.scale_state[0, 1] == (x * (1 + 9 * stage)).abs().max()

    if stage == 1:
        model[0][0].bias.grad[0] = torch.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1


@on_ranks(2)
def test_attach_refuses_what_it_cannot_honour(device):
    model = mlp(device, 4, 4)
    optimizer, world = AdamW(model.parameters()), dist.group.WORLD
    with pytest.raises(TypeError, match="nn.Module"):
        attach(optimizer)
    with pytest.raises(TypeError, match="Optimizer"):
        attach(model, world)
    with pytest.raises(ValueError, match="gather must be"):
        attach(model, gather="lazy")
    with pytest.raises(ValueError, match="this pipeline stage"):
        attach(model, optimizer, stages=world)
    with pytest.raises(ValueError, match="does not have"):
        attach(model, optimizer, summed={torch.ones(1): world})
    with pytest.raises(TypeError, match="ottava.optim.AdamW"):
        attach(model, torch.optim.SGD(model.parameters()), summed={model[0].bias: world})


@on_ranks(2)
def test_torchs_clipping_and_loss_scaling_on_fp16_shards(device):
    model, single = twins(mlp(device, 32, 33, 32))
    fully_shard(model, mesh=mesh_of(device))
    optimizer = AdamW(model.parameters(), grads="fp16")
    attach(model, optimizer)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    x = batch(0, device, 8, 32)[0]
    single(x).square().mean().backward()
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(own(x)).square().mean()).backward()
        if overflows and dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = torch.inf
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.skipped_steps) == (512, 1)
    assert_within(norm, nn.utils.clip_grad_norm_(single.parameters(), 0.01), 1e-3)
    assert_within(optimizer.grad_norm, torch.tensor(0.01), 1e-3)


@pytest.mark.parametrize("weights", ["cached", "packed"])
@on_ranks(2)
def test_a_partition_whose_parameters_are_views_of_buckets(device, weights):
    model, single = twins(ottava.convert(mlp(device, 32, 32, 32), weights=weights))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW, parameters_as_bucket_view=True)
    if weights == "packed":
        with pytest.raises(ValueError, match="parameters_as_bucket_view=False"):
            optimizer.step()
        return
    reference = AdamW(single.parameters())
    for step in range(3):
        x, target = batch(step, device, 8, 32)
        losses = train_step(model, optimizer, x, target), train_step(single, reference, x, target)
        assert_identical(*losses)
