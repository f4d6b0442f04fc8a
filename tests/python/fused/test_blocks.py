"""What convert does to whole transformer blocks, and all that must keep its meaning."""

import copy
import pickle
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import ottava
from ottava.distributed import ColwiseParallel, RowwiseParallel
from ottava.fused import fusion_notes, unfuse
from ottava.tools.train.model import ByteModel
from reference import assert_identical, error

transformers = pytest.importorskip("transformers")

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "bytes"]
# Its one cast is of the weights, so any difference in meaning stands out from rounding.
WEIGHTS_ONLY = ottava.Recipe(None, ottava.Cast(), None)


def build(device, family="Llama", **changes):
    if family == "bytes":
        model = ByteModel(32, 2, 2)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        config = getattr(transformers, family + ("TextConfig" if family == "Gemma3" else "Config"))
        model = getattr(transformers, f"{family}ForCausalLM")(
            config(**{"vocab_size": 64, "initializer_range": 0.1} | sizes | changes)
        )
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(device)


def tokens(device, length=12):
    return (torch.arange(2 * length, device=device).view(2, length) * 7 + 3) % 61 + 3


def passes(model, device, call=None):
    model.zero_grad()
    output = (model if call is None else call)(tokens(device))
    logits = getattr(output, "logits", output)
    logits.float().logsumexp(-1).sum().backward()
    return [logits.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_agrees_with_unfused(model, device, tolerance=1e-5):
    expected = passes(unfuse(copy.deepcopy(model)), device)
    for ours, theirs in zip(passes(model, device), expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < tolerance


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def fused_calls(model, device):
    with Calls() as calls:
        model(tokens(device))
    return calls.counts["fused_forward"]


@pytest.mark.parametrize("family", FAMILIES)
def test_fusing_keeps_a_models_meaning(device, family):
    model = build(device, family)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    names = [type(module).__name__ for module in model.modules()]
    ottava.convert(model, WEIGHTS_ONLY, exclude="lm_head")
    assert fused_calls(model, device) == 4
    assert_agrees_with_unfused(model, device)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert [type(module).__name__ for module in model.modules()] == names


@pytest.mark.parametrize("family", ["Llama", "bytes"])
def test_every_recipe_agrees_with_unfused(device, family, recipe):
    model = ottava.convert(build(device, family), recipe, exclude="lm_head")
    assert_agrees_with_unfused(model, device, 0.05)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma2", "bytes"])
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(device, family, autocast):
    model = build(device, family).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_agrees_with_unfused(ottava.convert(model, WEIGHTS_ONLY), device, 0.08)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_any_submodule_sees_what_it_saw(device, kind, before):
    base = build(device, "Qwen3", num_hidden_layers=1)
    for name, _ in base.model.layers[0].named_modules():
        seen = []

        def hook(module, *values, seen=seen):
            found = values[-1][:1] if isinstance(values[-1], tuple) else values[-1:]
            seen.append([value.detach().clone() for value in found])

        model = copy.deepcopy(base)
        register = getattr(model.model.layers[0].get_submodule(name), f"register_{kind}_hook")
        if before:
            register(hook)
        ottava.convert(model, WEIGHTS_ONLY)
        if not before:
            register(hook)
        passes(model, device)
        passes(unfuse(model), device)
        assert len(seen) == 2, name
        torch.testing.assert_close(seen[0], seen[1], rtol=1e-3, atol=1e-4)


def test_hooks_stop_only_their_own_group_and_only_while_they_last(device):
    model = ottava.convert(build(device), WEIGHTS_ONLY)
    block = model.model.layers[0]
    block.input_layernorm.register_forward_hook(lambda _, __, y: y.mul_(2))
    with block.mlp.up_proj.register_forward_hook(lambda _, __, y: -y):
        assert fused_calls(model, device) == 3
        assert_agrees_with_unfused(model, device)
        notes = {layer.name: layer.note for layer in ottava.summary(model).layers}
    assert "not fused" in notes["model.layers.0.mlp.gate_proj"]
    assert notes["model.layers.0.self_attn.k_proj"].endswith("; fused")
    assert "fused" not in notes["model.layers.0.self_attn.o_proj"]
    assert fused_calls(model, device) == 4

    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(tokens(device))
    assert seen >= set(block.modules())


def test_exclusions_and_mixed_recipes(device):
    model = build(device)
    classes = [type(block) for block in model.model.layers]
    ottava.convert(model, WEIGHTS_ONLY, exclude="*.0.self_attn.k_proj")
    assert fused_calls(model, device) == 3
    model.model.layers[1].mlp.down_proj.recipe = ottava.Recipe(None, ottava.Cast("e5m2"), None)
    assert fused_calls(model, device) == 2
    assert_agrees_with_unfused(model, device)
    ottava.convert(model, exclude="*")
    assert [type(block) for block in model.model.layers] == classes


@pytest.mark.parametrize(("family", "groups"), [("Mixtral", 2), ("Qwen2Moe", 3), ("Qwen3Moe", 3)])
def test_mixtures_fuse_attention_and_dense_mlps(device, family, groups):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    sizes |= {"shared_expert_intermediate_size": 24, "mlp_only_layers": [0]}
    model = ottava.convert(build(device, family, **sizes), WEIGHTS_ONLY)
    assert fused_calls(model, device) == groups
    assert_agrees_with_unfused(model, device)
    assert model(tokens(device), output_router_logits=True).aux_loss > 0


def test_what_is_patched_or_unknown_runs_as_written(device, monkeypatch):
    assert fused_calls(ottava.convert(build(device, hidden_act="relu")), device) == 2
    model = ottava.convert(build(device), WEIGHTS_ONLY)
    block = model.model.layers[0]
    monkeypatch.setattr(type(block.input_layernorm), "forward", lambda _, x: x.tanh())
    monkeypatch.setattr(type(block.mlp), "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x)))
    block.self_attn.v_proj.forward = lambda x: x[..., :16]
    assert fused_calls(model, device) == 1
    logits = model(tokens(device)).logits
    assert error(logits, unfuse(model)(tokens(device)).logits) < 1e-5


@pytest.mark.parametrize("before", [False, True])
def test_lora(device, before):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = build(device)
    if before:
        model = ottava.convert(peft.get_peft_model(model, config), WEIGHTS_ONLY)
    else:
        model = peft.get_peft_model(ottava.convert(model, WEIGHTS_ONLY), config)
    assert fused_calls(model, device) == 2
    assert_agrees_with_unfused(model, device)
    assert fused_calls(model.merge_and_unload(), device) == 4


def test_hidden_states_attentions_and_generation(device):
    model = ottava.convert(build(device, attn_implementation="eager"), WEIGHTS_ONLY).eval()
    twin = unfuse(copy.deepcopy(model))
    options = {"output_hidden_states": True, "output_attentions": True}
    ours, theirs = (each(tokens(device), **options) for each in (model, twin))
    assert len(ours.attentions) == 2
    for key in ("hidden_states", "attentions"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-4, atol=1e-5)
    assert fused_calls(model, device) == 4
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = twin.generate(tokens(device), use_cache=False, **options)
    assert_identical(model.generate(tokens(device), use_cache=True, **options), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(device, reentrant):
    model = ottava.convert(build(device, use_cache=False), "delayed")
    expected = passes(model, device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with Calls() as calls:
        assert_identical(passes(model, device), expected)
    assert calls.counts["fused_forward"] == 8


@pytest.mark.parametrize("family", ["Llama", "bytes"])
def test_copies_stay_fused(device, family):
    model = ottava.convert(ottava.convert(build(device, family)), "delayed")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert fused_calls(twin, device) == 4
        assert_identical(passes(twin, device), passes(model, device))


@pytest.mark.parametrize("family", ["Qwen3", "bytes"])
def test_compiles_whole(device, family):
    torch.compiler.reset()
    model = build(device, family, num_hidden_layers=1, use_cache=False)
    ottava.convert(model, "delayed", exclude="lm_head")
    if family == "bytes":
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for ours, theirs in zip(passes(model, device, compiled), passes(model, device), strict=True):
        assert error(ours, theirs) < 1e-3
    assert "fused_backward" in graphs[0]


@pytest.fixture
def mesh(device, tmp_path):
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.init_device_mesh(device.type, (1,))
    torch.distributed.destroy_process_group()


def assert_sharded_agrees(model, device, expected):
    actual = [t.to_local() if isinstance(t, DTensor) else t for t in passes(model, device)]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("weights", ["plain", "cached"])
def test_fsdp2_around_blocks_or_their_parts(device, mesh, weights):
    model = ottava.convert(build(device, use_cache=False), WEIGHTS_ONLY, weights=weights)
    expected = passes(unfuse(copy.deepcopy(model)), device)
    first, second = model.model.layers
    for module in (first.input_layernorm, first.mlp, first, second, model):
        fully_shard(module, mesh=mesh)
    assert_sharded_agrees(model, device, expected)
    assert fused_calls(model, device) == 3
    assert list(fusion_notes(model).values()).count("fused") == 9
    with pytest.raises(ValueError, match="before wrapping"):
        unfuse(model)


def test_tensor_parallel_layers_run_as_themselves(device, mesh):
    model = ottava.convert(build(device, use_cache=False), "rowwise")
    twin = copy.deepcopy(model)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    twin.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert_sharded_agrees(model, device, passes(twin, device))
    assert list(fusion_notes(model).values()).count("fused") == 9


def saved_bytes(model, device):
    """What the first block keeps for backward, beside its parameters."""
    block, storages = model.model.layers[0], {}
    x = torch.randn(1, 256, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    positions = model.model.rotary_emb(x, torch.arange(256, device=device)[None])

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        block(x, position_embeddings=positions)
    for parameter in block.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(("hidden", "key_heads"), [(896, 1), (688, 4)], ids=["3", "2"])
def test_a_llama_block_saves_little_over_half_as_much(device, recipe, hidden, key_heads):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    model = build(device, intermediate_size=hidden, num_key_value_heads=key_heads, **sizes)
    plain = saved_bytes(model.bfloat16(), device)
    assert saved_bytes(ottava.convert(model, recipe), device) <= 0.6 * plain


def test_transformers_is_not_imported():
    code = "import sys, ottava.fused; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_check_sees_each_layer_inside_a_fused_block(device, recipe):
    model = ottava.convert(build(device, num_hidden_layers=1), recipe)
    reports = []
    for each, count in ((unfuse(copy.deepcopy(model)), 0), (model, 2)):
        with ottava.check(each) as check, Calls() as calls:
            passes(each, device)
        assert calls.counts["fused_forward"] == count
        reports.append({(row.layer, row.product): row.calls for row in check.report().products})
    assert len(reports[1]) == 7 * 3
    assert reports[1] == reports[0]
