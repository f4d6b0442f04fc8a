import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    parallel,
)
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ottava
import reference
from distributed.ranks import on_ranks
from distributed.support import (
    Traffic,
    assert_within,
    batch,
    full,
    mesh_of,
    mlp,
    own,
    train_step,
    twins,
)
from ottava.distributed import ColwiseParallel, RowwiseParallel
from reference import assert_identical, passes

FP8_ERROR = 0.08
CUSTOM_RECIPES = [
    ottava.Recipe(high_precision_weight_grad=True),
    ottava.Recipe(input=None),
    ottava.Recipe(weight=None, grad_output=ottava.Cast(block=(1, 32), scale="pow2")),
    ottava.Recipe(*[ottava.Cast(block=(32, 32))] * 3),
    ottava.Recipe(*[ottava.Cast(scale="delayed")] * 3),
]


def split(model, device, layout=None, styles=ottava.distributed):
    plan = {
        "0": styles.ColwiseParallel(input_layouts=layout),
        "2": styles.RowwiseParallel(output_layouts=layout),
    }
    return parallelize_module(model, mesh_of(device), plan)


def assert_same_passes(model, single, x, dy, axis, tolerance):
    part = (lambda t: t) if axis is None else (lambda t: own(t, axis))
    y, dx, *gradients = passes(single, x, dy)
    expected = [part(y), part(dx), *gradients]
    for found, wanted in zip(passes(model, part(x), part(dy)), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert_within(found, wanted, tolerance)


@on_ranks(2)
def test_a_sequence_parallel_layer_uses_one_processs_operands(device, recipe):
    """With whole blocks on each rank, and equal amaxes, splitting changes no code."""
    tolerance = 2 * reference.product_tolerance(torch.float32, device)
    for by_columns in (True, False):
        layer, single = twins(ottava.Linear(256, 256, recipe=recipe, device=device))
        x, dy = torch.randn(2, 256, 256, device=device).unbind()
        x[:, ::128] = dy[:, ::128] = 6
        for module in (layer, single):
            module.weight.data[::128] = module.weight.data[:, ::128] = 0.1
        if by_columns:
            x[:128] *= 1000
            style, axes = ColwiseParallel(input_layouts=Shard(0)), (0, 1)
        else:
            dy[:128] *= 1000
            style, axes = RowwiseParallel(output_layouts=Shard(0)), (1, 0)
        parallelize_module(layer, mesh_of(device), style)
        y, dx, dw, db = passes(layer, own(x, axes[0]), own(dy, axes[1]))
        expected = passes(single, x, dy)
        assert_within(y, own(expected[0], axes[1]), tolerance)
        assert_within(dx, own(expected[1], axes[0]), tolerance)
        assert_within(dw, expected[2], tolerance)
        assert_within(db, expected[3], tolerance)


@pytest.mark.parametrize("recipe", [*ottava.RECIPES, *CUSTOM_RECIPES], ids=str)
@on_ranks(3)
def test_shapes_that_align_with_no_block(device, recipe):
    model, single = twins(mlp(device, 50, 99, 20))
    split(ottava.convert(model, recipe), device, Shard(1))
    x, dy = torch.randn(2, 21, 50, device=device), torch.randn(2, 21, 20, device=device)
    assert_same_passes(model, single, x, dy, 1, FP8_ERROR * 1.5)


@pytest.mark.parametrize("styles", ["ottava", "torch"])
@pytest.mark.parametrize("axis", [None, 1])
@on_ranks(2)
def test_either_style_under_autocast_converted_afterwards(device, styles, axis):
    model, single = twins(mlp(device, 32, 64, 32))
    layout = None if axis is None else Shard(axis)
    split(model, device, layout, parallel if styles == "torch" else ottava.distributed)
    ottava.convert(model, "rowwise")
    x, dy = torch.randn(2, 3, 8, 32, device=device).unbind()
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_passes(model, single, x, dy.bfloat16(), axis, FP8_ERROR)


@pytest.mark.parametrize("sizes", [(1, 100), (1e-6, 1e-6), (1e-6, 1)], ids=str)
@on_ranks(2)
def test_ranks_share_a_scale_when_their_history_fits_only_some(device, sizes):
    model, single = twins(
        nn.Sequential(nn.Linear(32, 64, False), nn.Identity(), nn.Linear(64, 32, False)).to(device)
    )
    split(ottava.convert(model, "delayed"), device, Shard(0))
    x, dy = torch.randn(2, 64, 32, device=device)
    passes(model, own(x), own(dy))
    ottava.sync_scales(model)
    factors = torch.tensor(sizes, device=device).repeat_interleave(32)[:, None]
    with ottava.check(model):
        found = passes(model, own(x * factors), own(dy * factors))
    expected = passes(single, x * factors, dy * factors)
    for part, wanted in zip(found[:2], expected, strict=False):
        assert_within(
            DTensor.from_local(part, mesh_of(device), [Shard(0)]), wanted, FP8_ERROR * 1.5
        )
    for gradient, wanted in zip(found[2:], expected[2:], strict=True):
        assert_within(gradient, wanted, FP8_ERROR * 1.5)


@on_ranks(3)
def test_uneven_features_and_tokens_as_dtensors(device):
    mesh = mesh_of(device)
    model, single = twins(mlp(device, 16, 40, 16))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0), use_local_output=False),
        "2": RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
    }
    parallelize_module(ottava.convert(model, "mxfp8"), mesh, plan)
    for tokens in (30, 31):
        x, dy = torch.randn(2, tokens, 16, device=device).unbind()
        found = passes(model, *(distribute_tensor(t, mesh, [Shard(0)]) for t in (x, dy)))
        for actual, expected in zip(found, passes(single, x, dy), strict=True):
            assert_within(actual, expected, FP8_ERROR)


@on_ranks(2)
def test_a_replicated_layer_sums_its_gradients(device):
    mesh = mesh_of(device)
    layer, single = twins(nn.Linear(16, 8, device=device))
    distribute_module(ottava.convert(layer, "rowwise"), mesh)
    x, dy = torch.randn(20, 16, device=device), torch.randn(20, 8, device=device)
    for placement in (Shard(0), Replicate()):
        found = passes(layer, *(distribute_tensor(t, mesh, [placement]) for t in (x, dy)))
        for actual, expected in zip(found, passes(single, x, dy), strict=True):
            assert_within(actual, expected, FP8_ERROR)


@pytest.mark.parametrize("layout", [None, Shard(1)], ids=str)
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
@on_ranks(2)
def test_twenty_steps_with_one_ranks_values_a_thousand_times_larger(device, recipe, layout):
    model, single = twins(ottava.convert(mlp(device, 32, 64, 32), recipe))
    for module in (model, single):
        module[1] = nn.ReLU()
        with torch.no_grad():
            module[0].weight[:32] *= 1000
            module[0].bias[:32] *= 1000
            module[2].weight[:, :32] /= 1000
    split(model, device, layout)
    optimizers = [torch.optim.Adam(m[0].parameters(), 0.05) for m in (model, single)]
    part = (lambda t: own(t, 1)) if layout else (lambda t: t)
    losses = []
    for step in range(20):
        x, target = batch(step % 2, device, 2, 32, 32)
        errors = model(part(x)) - part(target), single(x) - target
        for difference, optimizer in zip(errors, optimizers, strict=True):
            difference.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append([errors[0].square().mean().item(), part(errors[1]).square().mean().item()])
    found, expected = torch.tensor(losses).t()
    assert expected[-1] < 0.7 * expected[1]
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


@on_ranks(4)
def test_projections_of_one_input_gather_half_of_bf16s_bytes_once(device, recipe):
    layers = nn.ModuleList(ottava.Linear(256, 16, recipe=recipe, device=device) for _ in range(3))
    parallelize_module(layers, mesh_of(device), {"*": ColwiseParallel(input_layouts=Shard(1))})
    x = torch.randn(2, 64, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    with Traffic() as traffic:
        together = [layer(x) for layer in layers]
    assert 0.5 <= traffic.bytes() / (3 * x.nbytes) <= 0.53
    assert_identical(together, [layer(x.clone()) for layer in layers])

    before = layers[0](x)
    x.data.neg_()
    assert not torch.equal(layers[0](x), before)
    with torch.no_grad():
        x.neg_()
        assert_identical(layers[1](x), together[1])


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@on_ranks(2)
def test_recomputation_frozen_layers_and_inference(device, recipe):
    model = split(ottava.convert(mlp(device, 32, 64, 32), recipe), device, Shard(0))
    x = torch.randn(8, 32, device=device) * (1 + dist.get_rank())
    with torch.inference_mode():
        evaluated = model(x)
    y, dx, *gradients = passes(model, x, x)
    assert_identical(evaluated, y)
    for reentrant in (False, True):
        model.zero_grad()
        leaf = x.clone().requires_grad_()
        checkpoint(model, leaf, use_reentrant=reentrant).backward(x)
        assert_identical(leaf.grad, dx)
        assert_identical([full(p.grad) for p in model.parameters()], list(map(full, gradients)))
    leaf = x.clone().requires_grad_()
    model.requires_grad_(False)(leaf).backward(x)
    assert_identical(leaf.grad, dx)


@on_ranks(2)
def test_a_nan_on_one_rank_reaches_every_ranks_gradient(device, recipe):
    model = split(ottava.convert(mlp(device, 32, 64, 32), recipe), device, Shard(0))
    x = torch.randn(8, 32, device=device)
    spoilt = x.clone()
    if dist.get_rank() == 1:
        spoilt[3, 5] = torch.nan
    assert not passes(model, spoilt, x)[2].to_local().isfinite().all()
    assert passes(model, x, x)[2].to_local().isfinite().all()


@pytest.mark.parametrize("styles", ["ottava", "torch"])
@pytest.mark.parametrize("weights", ["cached", "packed"])
@on_ranks(2)
def test_a_split_weight_keeps_its_mode(device, weights, styles):
    model, single = twins(mlp(device, 32, 64, 32))
    ottava.convert(model, "mxfp8", weights=weights)
    split(model, device, Shard(0), parallel if styles == "torch" else ottava.distributed)
    ottava.convert(single, "mxfp8", weights=weights)
    optimizers = [ottava.optim.AdamW(m.parameters(), 0.01) for m in (model, single)]
    x, target = batch(0, device, 64, 32)
    before = full(model.state_dict()["2.weight"]).to(device, copy=True)
    for _ in range(3):
        train_step(model, optimizers[0], own(x), own(target))
        train_step(single, optimizers[1], x, target)
    assert ottava.weights.mode_of(model[2].weight._local_tensor) == weights
    moved = full(model.state_dict()["2.weight"]).to(device) - before
    assert_within(moved, single.state_dict()["2.weight"].to(device) - before, 0.1)


@pytest.mark.parametrize("layout", [None, Shard(0)], ids=str)
@on_ranks(2)
def test_compiled(device, layout):
    model = split(ottava.convert(mlp(device, 32, 64, 32), weights="cached"), device, layout)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=layout is None)
    x = torch.randn(8, 32, device=device)
    assert_identical(*([full(t) for t in passes(m, x, x)] for m in (compiled, model)))
