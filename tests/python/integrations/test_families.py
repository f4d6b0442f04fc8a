import copy
import pickle
import subprocess
import sys
from functools import partial

import accelerate
import pytest
import torch
import transformers
from accelerate import hooks
from transformers.pytorch_utils import Conv1D

import ottava
import reference
from ottava.weights import MODES
from reference import assert_identical, error, passes


def gradients(model, inputs):
    found = torch.autograd.grad(model(**inputs).loss, list(model.parameters()), allow_unused=True)
    return torch.cat([gradient.flatten() for gradient in found if gradient is not None])


def left_out(model):
    return {row.name: row.note for row in ottava.summary(model).layers if row.recipe is None}


def test_a_converted_model_tracks_the_original(family, tiny, batch):
    plain = tiny(family)
    model, inputs = ottava.convert(copy.deepcopy(plain)), batch(plain)
    assert set(left_out(model).values()) <= {"output head", "router"}
    assert_identical(model.state_dict(), plain.state_dict())
    assert 0 < error(model(**inputs).logits, plain(**inputs).logits) < 0.1
    assert error(gradients(model, inputs), gradients(plain, inputs)) < 0.2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"lm_head"}),
        ("gpt2", {"lm_head"}),
        ("t5", {"lm_head"}),
        ("vit", {"classifier"}),
        ("bert", {"cls.predictions.transform.dense", "cls.predictions.decoder"}),
        ("qwen2-moe", {"lm_head", *(f"model.layers.{i}.mlp.shared_expert_gate" for i in (0, 1))}),
    ],
)
def test_heads_and_routers_stay_unless_a_filter_selects_them(name, expected, tiny):
    model = tiny(name)
    assert set(left_out(ottava.convert(model))) == expected
    assert not left_out(ottava.convert(model, filter=lambda module, name: True))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_generate(name, mode, tiny, batch):
    model = ottava.convert(tiny(name), "rowwise", weights=mode)
    prompt = batch(model)["input_ids"]
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with torch.inference_mode():
        cached, fresh = (model.generate(prompt, use_cache=use, **options) for use in (True, False))
    assert_identical(cached.sequences, fresh.sequences)
    assert error(torch.stack(cached.logits), torch.stack(fresh.logits)) < 0.02
    assert gradients(model, batch(model)).isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3-moe"])
def test_gradient_checkpointing(name, reentrant, tiny, batch):
    plain = ottava.convert(tiny(name), "delayed").train()
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (plain, model):
        torch.manual_seed(0)
        each(**batch(each), use_cache=False).loss.backward()
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_plain_transformers_loads_what_was_saved(name, recipe, mode, tiny, batch, tmp_path):
    model = ottava.convert(tiny(name), recipe, weights=mode)
    model(**batch(model)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    saved = model.state_dict()
    for key, value in loaded.state_dict().items():
        assert_identical(value, saved[key].cpu())


@pytest.mark.parametrize("shape", [(48, 48), (40, 100)])
def test_conv1d(recipe, shape, device):
    inputs, outputs = shape
    layer = Conv1D(outputs, inputs).to(device)
    torch.nn.init.normal_(layer.bias, std=0.1)
    linear = ottava.Linear(inputs, outputs, device=device, recipe=recipe)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    assert isinstance(ottava.convert(layer, recipe), Conv1D)
    x, dy = torch.randn(2, 17, inputs, device=device), torch.randn(2, 17, outputs, device=device)
    y, dx, dw, db = passes(layer, x, dy)
    assert dw.shape == layer.state_dict()["weight"].shape == shape
    for actual, expected in zip((y, dx, dw.T, db), passes(linear, x, dy), strict=True):
        assert error(actual, expected) < reference.product_tolerance(torch.float32, device)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_pickling_and_converting_back(name, tiny, batch):
    model = tiny(name)
    inputs = batch(model)
    converted = ottava.convert(copy.deepcopy(model), weights="cached")
    restored = pickle.loads(pickle.dumps(converted))
    assert_identical(restored(**inputs).logits, converted(**inputs).logits)
    ottava.convert(restored, exclude="*")
    assert list(map(type, restored.modules())) == list(map(type, model.modules()))
    assert_identical(restored(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "changes"),
    [("mixtral", {"hidden_act": "gelu"}), ("qwen3-moe", {"hidden_act": "relu2"}), ("gpt-oss", {})],
)
def test_experts_keep_their_activation_biases_and_layout(name, changes, mode, recipe, tiny, device):
    plain = tiny(name, num_hidden_layers=1, **changes).model.layers[0].mlp.experts
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    experts = ottava.convert(copy.deepcopy(plain), recipe, weights=mode)
    x, dy = torch.randn(2, 50, 32, device=device)
    weights, choices = torch.rand(50, 4, device=device).topk(2)

    def results(module):
        y = module(x.requires_grad_(), choices, weights.requires_grad_())
        return y, *torch.autograd.grad(y, (x, weights, *module.parameters()), dy)

    for actual, expected in zip(results(experts), results(plain), strict=True):
        assert 0 < error(actual, expected) < 0.13
    assert ottava.summary(experts).layers[0].recipe == recipe


def test_experts_with_their_own_forward_are_reported(tiny):
    usual = tiny("mixtral").model.layers[0].mlp.experts

    class Doubled(type(usual)):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    assert left_out(ottava.convert(Doubled(usual.config))) == {"": "has its own forward"}


def test_a_device_map_hook_is_kept(device):
    plain = torch.nn.Linear(32, 16, device=device)
    hooked = hooks.add_hook_to_module(copy.deepcopy(plain), hooks.AlignDevicesHook(device))
    x = torch.randn(5, 32)
    exact = hooked(x)
    assert_identical(ottava.convert(hooked)(x), ottava.convert(plain)(x.to(device)))
    assert_identical(ottava.convert(hooked, exclude="*")(x), exact)


@pytest.mark.parametrize("hooked_first", [False, True])
def test_removed_device_hooks_leave_nothing_in_the_way(hooked_first, tiny, batch, device):
    plain = tiny("llama")
    model, inputs = copy.deepcopy(plain), batch(plain)
    if not hooked_first:
        ottava.convert(model)
    hooks.attach_align_device_hook(model, device)
    hooks.remove_hook_from_submodules(model)
    assert set(ottava.fused.fusion_notes(ottava.convert(model)).values()) == {"fused"}
    assert_identical(model(**inputs).logits, ottava.convert(copy.deepcopy(plain))(**inputs).logits)
    assert_identical(ottava.convert(model, exclude="*")(**inputs).logits, plain(**inputs).logits)


def test_offloading(device):
    plain = torch.nn.Sequential(torch.nn.Linear(32, 16, device=device))
    x = torch.randn(5, 32, device=device)
    early = accelerate.cpu_offload(copy.deepcopy(plain), device)
    assert left_out(ottava.convert(early)) == {"0": "is offloaded by a device_map"}
    late = accelerate.cpu_offload(ottava.convert(copy.deepcopy(plain)), device)
    assert 0 < error(late(x), plain(x)) < 0.1
    assert_identical(ottava.convert(late, exclude="*")(x), plain(x))


def test_a_base_model_that_is_an_ordinary_module_is_no_head():
    class Model(transformers.PreTrainedModel):
        base_model_prefix = "body"

    model = Model(transformers.PreTrainedConfig())
    model.body, model.top = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.nn.Linear(8, 8)
    assert left_out(ottava.convert(model)) == {"top": "output head"}


@pytest.mark.parametrize("every_layer", [False, True])
def test_resizing_and_tying_embeddings(every_layer, tiny, batch, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    expected = model(**batch(model)).logits
    ottava.convert(model, weights="packed", filter=(lambda *_: True) if every_layer else None)
    model.resize_token_embeddings(101, mean_resizing=False)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error(model(**batch(model)).logits[..., :96], expected) < 0.1
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_identical(loaded.lm_head.weight.data, model.state_dict()["lm_head.weight"].cpu())


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_beams_and_static_caches(options, tiny, batch):
    model = ottava.convert(tiny("gemma3"), "rowwise", weights="packed")
    generate = partial(
        model.generate, batch(model)["input_ids"], max_new_tokens=3, disable_compile=True
    )
    expected = generate(use_cache=False, num_beams=options.get("num_beams", 1))
    assert_identical(generate(**options), expected)


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
def test_experts_compile_whole(name, tiny, device):
    torch.compiler.reset()
    experts = ottava.convert(tiny(name, num_hidden_layers=1).model.layers[0].mlp.experts)
    weights, choices = torch.rand(9, 4, device=device).topk(2)
    inputs = torch.randn(9, 32, device=device), choices, weights
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    assert_identical(compiled(*inputs), experts(*inputs))


def test_transformers_and_peft_stay_optional():
    code = (
        "import sys, torch, ottava; ottava.convert(torch.nn.Linear(4, 4));"
        "assert not {'transformers', 'peft', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_summary_calls_fp8_only_the_layers_that_mamba_runs(device):
    config = transformers.MambaConfig(vocab_size=32, hidden_size=16, num_hidden_layers=1)
    model = ottava.convert(transformers.MambaModel(config)).to(device).eval()
    with ottava.check(model) as checked:
        model(torch.randint(32, (1, 4), device=device))
    in_fp8 = {row.name for row in ottava.summary(model).layers if row.recipe}
    assert in_fp8 == {row.layer for row in checked.report().products}
    assert left_out(model) == {"layers.0.mixer.dt_proj": "MambaMixer never calls it"}
