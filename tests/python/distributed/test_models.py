import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import ottava
from distributed.ranks import on_ranks
from distributed.support import Traffic, assert_within, mesh_of, mlp, own, twins
from ottava.distributed import ColwiseParallel, RowwiseParallel, attach
from ottava.fused import GatedMLP
from reference import assert_identical, passes


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@on_ranks(2)
def test_a_hugging_face_model_with_recomputation_under_fsdp(device, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=True
    )
    models = twins(transformers.AutoModelForCausalLM.from_config(config).to(device))
    for model in models:
        ottava.convert(model, "mxfp8", weights="cached").gradient_checkpointing_enable()
    model, single = models
    for block in model.model.layers if family == "Llama" else model.transformer.h:
        fully_shard(block, mesh=mesh_of(device))
    attach(fully_shard(model, mesh=mesh_of(device)))
    tokens = torch.arange(20, device=device)[None]
    for _ in range(2):
        losses = []
        for module in models:
            torch.manual_seed(0)
            losses.append(module(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
        assert_identical(*losses)
    for found, expected in zip(model.parameters(), single.parameters(), strict=True):
        assert_within(found.grad, expected.grad, 1e-5)


@on_ranks(2)
def test_a_fused_block_under_sequence_parallelism(device):
    model, single = twins(GatedMLP(64, 128, device=device, recipe="mxfp8"))
    plan = {
        "gate_proj": ColwiseParallel(input_layouts=Shard(0)),
        "up_proj": ColwiseParallel(input_layouts=Shard(0)),
        "down_proj": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh_of(device), plan)
    x, dy = torch.randn(2, 64, 64, device=device).unbind()
    with Traffic() as traffic:
        model(own(x))
    assert traffic.bytes("send") == own(x).numel() * 33 / 32
    y, dx, *gradients = passes(single, x, dy)
    for found, expected in zip(passes(model, own(x), dy), [y, own(dx), *gradients], strict=True):
        assert_within(found, expected, 0.01)


@on_ranks(2)
def test_summary_and_check_see_through_shards(device):
    model = ottava.convert(mlp(device, 32, 48, 32), "rowwise", weights="cached")
    fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
    with ottava.check(model):
        model(torch.randn(4, 32, device=device)).sum().backward()
    layers = ottava.summary(model).layers
    assert [(layer.shape, layer.recipe) for layer in layers] == [
        ((48, 32), "rowwise"),
        ((32, 48), "rowwise"),
    ]


@on_ranks(2)
def test_summary_counts_the_casts_and_bytes_of_shards(device):
    model = ottava.convert(mlp(device, 32, 48, bias=False), weights="cached")
    attach(fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        for _ in range(3):
            model(torch.randn(4, 32, device=device)).sum().backward()
        optimizer.step()
    (layer,) = ottava.summary(model).layers
    assert (layer.hits, layer.misses) == (10, 2)
    assert layer.bytes == 24 * 32 * (4 + 1) + 2 * 4
