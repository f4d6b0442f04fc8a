import copy

import peft
import pytest
import torch

import ottava
from ottava.weights import MODES
from reference import assert_identical, error

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TARGETS = {
    "llama": ["q_proj", "v_proj", "up_proj"],
    "gpt2": ["c_attn", "c_fc"],
    "mixtral": ["q_proj", "v_proj"],
}


def adapted(model, name, mode, order, **options):
    config = peft.LoraConfig(r=4, target_modules=TARGETS[name], **options)
    torch.manual_seed(0)
    if order == "before":
        return ottava.convert(peft.get_peft_model(model, config), weights=mode)
    return peft.get_peft_model(ottava.convert(model, weights=mode), config)


def train(model, inputs):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(8):
        losses.append(model(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.02


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TARGETS)
def test_adapters_train_and_merge(name, mode, order, tiny, batch):
    model = adapted(tiny(name), name, mode, order)
    inputs = batch(model)
    assert all(
        (row.recipe is None) == ("lora_" in row.name or "lm_head" in row.name)
        for row in ottava.summary(model).layers
    )
    expected = {
        key: value.clone()
        for key, value in model.state_dict().items()
        if "base_layer.weight" in key
    }
    untrained = model(**inputs).logits
    train(model, inputs)
    trained = model(**inputs).logits
    deltas = {
        key: model.get_submodule(key.removesuffix(".base_layer.weight"))
        .get_delta_weight("default")
        .cpu()
        for key in expected
    }

    merged = model.merge_and_unload()
    assert error(merged(**inputs).logits, trained) < min(0.1, error(untrained, trained) / 2)
    for key, base in expected.items():
        weight = merged.state_dict()[
            key.removeprefix("base_model.model.").replace(".base_layer", "")
        ]
        assert error(weight, base.cpu() + deltas[key]) < (2**-11 if mode == "packed" else 1e-6)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", TARGETS)
def test_the_base_takes_one_byte_a_weight(name, order, tiny, batch):
    model = adapted(tiny(name).requires_grad_(order == "before"), name, "packed", order)
    train(model, batch(model))
    rows = [row for row in ottava.summary(model).layers if row.recipe]
    assert sum(row.bytes for row in rows) < 1.2 * sum(row.parameters for row in rows)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_saved_adapter_loads_over_a_fresh_base(options, mode, tiny, batch, tmp_path):
    base = tiny("llama")
    model = adapted(copy.deepcopy(base), "llama", mode, "after", **options)
    inputs = batch(model)
    train(model, inputs)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(ottava.convert(base, weights=mode), tmp_path)
    assert_identical(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("mode", MODES)
def test_adapters_on_experts(mode, order, tiny, batch):
    model = adapted(
        tiny("qwen3-moe"), "mixtral", mode, order, target_parameters=["gate_up_proj", "down_proj"]
    )
    train(model, batch(model))
    learnt = [
        p.any() for key, p in model.named_parameters() if "experts" in key and "lora_B" in key
    ]
    assert learnt == [True] * 4
    trained = model(**batch(model)).logits
    assert error(model.merge_and_unload()(**batch(model)).logits, trained) < 0.1


def test_wrapping_and_unloading_lose_no_bit(tiny):
    model = ottava.convert(tiny("llama"), weights="packed")
    expected = copy.deepcopy(model.state_dict())
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=TARGETS["llama"]))
    assert_identical(wrapped.unload().state_dict(), expected)


@pytest.mark.parametrize("order", ["before", "after"])
def test_modules_to_save_train_and_load(order, tiny, batch, tmp_path):
    base = tiny("llama")
    model = adapted(copy.deepcopy(base), "llama", "packed", order, modules_to_save=["down_proj"])
    train(model, batch(model))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(ottava.convert(base, weights="packed"), tmp_path)
    expected, actual = map(peft.get_peft_model_state_dict, (model, loaded))
    for key, value in expected.items():
        assert error(actual[key].cpu(), value.cpu()) < 2**-11


def test_add_adapter_after_convert(tiny, batch):
    model = ottava.convert(tiny("llama"), weights="packed")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=TARGETS["llama"]))
    train(model, batch(model))
    rows = [
        row for row in ottava.summary(ottava.convert(model, weights="packed")).layers if row.recipe
    ]
    assert sum(row.bytes for row in rows) < 1.2 * sum(row.parameters for row in rows)
