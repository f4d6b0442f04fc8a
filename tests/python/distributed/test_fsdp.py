from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import ottava
from distributed.ranks import on_ranks
from distributed.support import Traffic, assert_within, batch, full, mesh_of, mlp, own, twins
from ottava.distributed import ColwiseParallel, RowwiseParallel, attach
from ottava.nn.layer import Float8Layer
from ottava.weights import Float8Weight, backward_operand, forward_operand
from reference import assert_identical


def sharded_and_single(model, recipe, mesh, **options):
    """Each child with parameters is a unit of its own."""
    model, single = twins(model)
    ottava.convert(model, recipe, weights="cached")
    for child in model.children():
        if list(child.parameters()):
            fully_shard(child, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options), ottava.convert(single, recipe)


def run(model, x):
    x = x.clone().requires_grad_(x.is_floating_point())
    y = model(x)
    y.backward(y.detach().cos())
    return y.detach(), x.grad


def assert_same_pass(model, single, x):
    """Equal codes give equal products. Only the mean over the ranks rounds."""
    model.zero_grad()
    single.zero_grad()
    assert_identical(run(model, x), run(single, x))
    for found, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert_within(found.grad.to(x.device), expected.grad, 1e-6)


def rescale(*models):
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():
                parameter.mul_(1.5)


@on_ranks(3)
def test_uneven_and_empty_shards_match_one_process(device, recipe):
    model, single = sharded_and_single(mlp(device, 150, 400, 16, 2), recipe, mesh_of(device))
    x = torch.randn(5, 150, device=device)
    assert_same_pass(model, single, x)
    attach(model)
    for _ in range(2):
        rescale(model, single)
        assert_same_pass(model, single, x)


@on_ranks(3)
def test_a_large_layer_on_three_ranks(device):
    model, single = sharded_and_single(mlp(device, 1024, 4096), "blockwise", mesh_of(device))
    assert_same_pass(model, single, torch.randn(2, 1024, device=device))


@pytest.mark.parametrize("gather", ["on-demand", "all"])
@on_ranks(2)
def test_bytes_and_collectives(device, recipe, gather):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = mlp(device, 256, 256, 256, bias=False)
    model, single = sharded_and_single(model, recipe, mesh_of(device), mp_policy=policy)
    attach(model, gather=gather)
    x = torch.randn(4, 256, device=device, dtype=torch.bfloat16)
    run(model, x)
    with Traffic() as traffic:
        found = run(model, x)
    with torch.autocast(device.type, torch.bfloat16):
        assert_identical(found, run(single, x))

    layouts = 2 if gather == "all" and recipe in ("rowwise", "mxfp8") else 1
    bf16_bytes = 2 * 2 * 2 * 256 * 256  # passes, layers, bytes
    assert len(traffic.of("allreduce")) == 1
    assert len(traffic.of("allgather")) == 4
    assert traffic.bytes("allgather") == layouts * bf16_bytes / 2
    assert traffic.bytes("allreduce") <= 0.02 * bf16_bytes


@on_ranks(2)
def test_shards_are_cast_again_only_after_a_write_on_some_rank(device):
    model, single = sharded_and_single(mlp(device, 32, 32), "tensorwise", mesh_of(device))
    attach(model)
    x = torch.randn(4, 32, device=device)
    before = run(model, x)
    unseen = model[0].weight._local_tensor.store.values
    unseen.neg_()
    assert_identical(run(model, x), before)
    unseen.neg_()
    with torch.no_grad():
        single[0].weight[-1] *= 100
        if dist.get_rank() == 1:
            model[0].weight.to_local()[-1] *= 100
    assert_same_pass(model, single, x)

    rescale(single)
    for name, value in model.state_dict().items():
        value.to_local().copy_(own(single.state_dict()[name]))
    assert_same_pass(model, single, x)


class Recomputed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("how", ["not resharded", "inside", "outside", "reentrant", "accumulating"])
@on_ranks(3)
def test_a_pass_that_needs_both_layouts(device, how):
    block = mlp(device, 40, 70, 40)
    if how == "inside":
        model = nn.Sequential(Recomputed(block), Recomputed(mlp(device, 40, 8)))
    elif how in ("outside", "reentrant"):
        model = Recomputed(block, mlp(device, 40, 8))
        model.reentrant = how == "reentrant"
    else:
        model = nn.Sequential(block)
    reshard = how != "not resharded"
    model, single = sharded_and_single(
        model, "mxfp8", mesh_of(device), reshard_after_forward=reshard
    )
    attach(model)
    x = torch.randn(5, 40, device=device)
    for _ in range(3):
        if how == "accumulating":
            for last in (False, True):
                model.set_reshard_after_backward(last)
                assert_identical(run(model, x), run(single, x))
        assert_same_pass(model, single, x)
        rescale(model, single)


@on_ranks(2)
def test_resharding_frees_every_gathered_form(device):
    model = nn.Sequential(Recomputed(mlp(device, 32, 32)))
    model, _ = sharded_and_single(model, "rowwise", mesh_of(device))
    seen = []
    model[0][0][0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight))
    run(model, torch.randn(4, 32, device=device))
    forms = seen[0].source.tensors()
    assert [form.untyped_storage().nbytes() for form in forms] == [0, 0]
    with pytest.raises(RuntimeError, match="freed"):
        seen[0].sum()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@on_ranks(4)
def test_hsdp_from_the_meta_device(device, recipe):
    model, _ = sharded_and_single(mlp("meta", 48, 33, 8), recipe, mesh_of(device, 2, 2))
    single = ottava.convert(mlp(device, 48, 33, 8), recipe)
    model.to_empty(device=device)
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), single.parameters(), strict=True):
            parameter.to_local().copy_(own(value, 0, mesh_of(device, 2, 2)["inner"]))
    attach(model)
    for _ in range(2):
        with Traffic() as traffic:
            assert_same_pass(model, single, batch(0, device, 5, 48)[0])
        assert traffic.of("allgather")[0][1] == torch.uint8


@on_ranks(2)
def test_cpu_offload(device):
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    model = nn.Sequential(Recomputed(mlp(device, 40, 33, 8)))
    model, single = sharded_and_single(model, "mxfp8", mesh_of(device), offload_policy=policy)
    attach(model)
    copies = []

    def to(weight, *arguments, **options):  # on a CPU, too, the move makes a copy
        copies.append(torch.Tensor.to(weight, *arguments, **options, copy=True))
        return copies[-1]

    x = torch.randn(5, 40, device=device)
    for _ in range(2):
        with mock.patch.object(Float8Weight, "to", to):
            assert_same_pass(model, single, x)
        rescale(model, single)
    assert {copy.store.values.untyped_storage().nbytes() for copy in copies[-2:]} == {0}


@on_ranks(1)
def test_one_rank(device):
    model, single = sharded_and_single(mlp(device, 40, 33, 8), "mxfp8", mesh_of(device))
    attach(model, gather="all")
    for _ in range(2):
        assert_same_pass(model, single, torch.randn(5, 40, device=device))


def codes_and_scales(buffer, rows, cols, block):
    """Reads the operand layout: codes padded to 16 each way, and then their scales."""

    def grid(*sizes):
        pairs = zip(sizes, block or (-1, -1), strict=True)
        return [1 if side == -1 else -(-size // side) for size, side in pairs]

    height, width = rows + -rows % 16, cols + -cols % 16
    codes = buffer[: height * width].view(height, width)
    scales = buffer[height * width :].view(
        torch.float8_e8m0fnu if block == (1, 32) else torch.float
    )
    padded_down = grid(height, width)[0]
    by_column = block and block[0] == 1
    scales = scales.view(-1, padded_down).t() if by_column else scales.view(padded_down, -1)
    down, across = grid(rows, cols)
    return codes[:rows, :cols], scales[:down, :across]


class Stacked(Float8Layer):
    """Weights of any shape, whose leading axes are rows, and which may be stored transposed."""

    def __init__(self, shape, transposed, recipe, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape, device=device))
        self.is_transposed, self.recipe = transposed, recipe

    def forward(self, x):
        """The values that the forward and the backward product would take."""
        results, cast = [], self.recipe.weight
        for operand in (forward_operand, backward_operand):
            data, scales = operand(self.weight, self.recipe.text, self.is_transposed)
            if data.is_floating_point():
                matrix = data if operand is forward_operand else data.t()
                how = self.recipe.text, 1, None, True, False, False, None, None  # as a weight
                data, scales, *_ = torch.ops.ottava.cast_operand(matrix, *how)
            if scales is None:
                sides = self.weight.shape[-1], self.weight.shape[:-1].numel()
                data, scales = codes_and_scales(data, *sides, cast.block)
            results.append(ottava.Float8Tensor(data, scales, block=cast.block))
        return [result.dequantize() for result in results]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
@on_ranks(3)
def test_expert_and_transposed_weights_split_along_any_axis(device, recipe):
    for shape, axis in [((5, 45, 66), 0), ((5, 45, 66), 1), ((5, 45, 66), 2), ((50, 201), 1)]:
        for transposed in (False, True):
            layer, single = twins(Stacked(shape, transposed, recipe, device))
            ottava.weights.hold(layer.weight, "cached", layer.recipe, transposed)
            fully_shard(layer, mesh=mesh_of(device), shard_placement_fn=lambda _, a=axis: Shard(a))
            with torch.no_grad(), Traffic() as traffic:
                assert_identical(layer(None), single(None))
            in_fp8 = axis in (0, len(shape) - 1)
            assert traffic.of("allgather")[0][1] == (torch.uint8 if in_fp8 else torch.float32)


class Tied(nn.Module):
    def __init__(self, head_first, device):
        super().__init__()
        parts = [("embedding", nn.Embedding(31, 16)), ("head", nn.Linear(16, 31, bias=False))]
        for name, part in reversed(parts) if head_first else parts:
            self.add_module(name, part.to(device))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x) + x @ self.head.weight.t()


@pytest.mark.parametrize("head_first", [False, True])
@on_ranks(2)
def test_other_readers_of_a_weight_get_its_exact_values(device, head_first):
    model, single = twins(Tied(head_first, device))
    ottava.convert(model, "rowwise", weights="cached")
    fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
    for _ in range(2):
        assert_same_pass(model, ottava.convert(single, "rowwise"), torch.arange(9, device=device))
    if head_first:
        model.unshard()
        with torch.no_grad(), pytest.raises(RuntimeError, match="would be lost"):
            model.head.weight.zero_()


@on_ranks(2)
def test_evaluation_first_frozen_and_plain_weights(device):
    model = mlp(device, 32, 48, 8)
    model, single = twins(ottava.convert(model, "rowwise"))
    ottava.convert(model[0], "rowwise", weights="cached").requires_grad_(False)
    fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
    attach(model)
    x = torch.randn(4, 32, device=device)
    with torch.no_grad():
        assert_identical(model(x), single(x))
    with torch.inference_mode():
        assert_identical(model(x), single(x))
    assert_identical(run(model, x), run(single, x))


@on_ranks(2)
def test_a_nan_in_one_shard_spoils_the_output_until_it_is_gone(device, recipe):
    model, single = sharded_and_single(mlp(device, 32, 32), recipe, mesh_of(device))
    x, local = torch.randn(4, 32, device=device), model[0].weight._local_tensor
    with torch.no_grad():
        kept = local.read().clone()
        if dist.get_rank() == 1:
            local[3, 5] = torch.nan
        assert not model(x).isfinite().all()
        local.copy_(kept)
        assert_identical(model(x), single(x))


@on_ranks(2)
def test_compiled_blocks_share_one_graph(device):
    model = nn.Sequential(*(mlp(device, 40, 33, 40) for _ in range(3)))
    model, single = sharded_and_single(model, "mxfp8", mesh_of(device))
    counter = CompileCounterWithBackend("aot_eager")
    for block in model:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    attach(model)
    for _ in range(2):
        assert_same_pass(model, single, torch.randn(5, 40, device=device))
        rescale(model, single)
    assert counter.frame_count == 1


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@on_ranks(4)
def test_twenty_steps_on_a_two_dimensional_mesh(device, recipe):
    mesh = mesh_of(device, 2, 2)
    model, single = twins(mlp(device, 32, 96, 32))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(ottava.convert(model, recipe, weights="cached"), mesh["inner"], plan)
    fully_shard(model, mesh=mesh["outer"], reshard_after_forward=True)
    models = model, ottava.convert(single, recipe)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01) for m in models]
    attach(model, optimizers[0])
    losses = []
    for step in range(20):
        whole = batch(step % 2, device, 4, 16, 32)
        part = [own(own(t, 0, mesh["outer"]), 1, mesh["inner"]) for t in whole]
        with Traffic() as traffic:
            pair = [
                (m(x) - y).square().mean() for m, (x, y) in zip(models, (part, whole), strict=True)
            ]
        (pair[0] / 2 + pair[1]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(pair[0].detach())
        losses.append([pair[0].item() / 4, pair[1].item()])
    found, expected = torch.tensor(losses).t()
    assert expected[-1] < 0.5 * expected[1]
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)
    assert traffic.bytes("allgather") == 2 * 32 * 48 + 4 * (48 + 32)
    assert_within(model[0].weight, full(single[0].weight), 0.1)


@on_ranks(2)
def test_packed_weights_are_refused(device):
    model = ottava.convert(mlp(device, 32, 32), weights="packed")
    with pytest.raises(RuntimeError, match='weights="cached"'):
        fully_shard(model, mesh=mesh_of(device))(torch.ones(32, device=device))
