"""The model that is saved is the one that was trained, and saving it needs little memory."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import ottava
from reference import assert_identical, share


def flat(state, keys):
    return torch.cat([state[key].float().flatten().cpu() for key in keys])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_small_updates_reach_a_reloaded_model(tiny, family, dtype, tmp_path):
    model = tiny(family).to(dtype)
    ottava.convert(model.base_model, weights="packed")
    keys = [name for name, p in model.named_parameters() if ottava.weights.mode_of(p) == "packed"]
    start = flat(model.state_dict(), keys)
    optimizer = ottava.optim.AdamW(model.parameters(), 2e-6, weight_decay=0)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    for _ in range(5):
        optimizer.step()
    trained = flat(model.state_dict(), keys)

    def reloaded():
        model.save_pretrained(tmp_path)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    assert torch.equal(flat(reloaded().state_dict(), keys), trained)
    assert model.dtype == dtype
    ottava.convert(model, weights="plain")
    assert reloaded().dtype == dtype
    kept = flat(reloaded().state_dict(), keys)
    assert share(kept - start, trained - start) == pytest.approx(1, abs=0.1)


def test_a_base_of_one_byte_keeps_its_dtype(tiny, tmp_path):
    model = ottava.convert(tiny("llama").bfloat16().requires_grad_(False), weights="packed")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for actual, expected in zip(loaded.parameters(), model.parameters(), strict=True):
        assert_identical(actual, expected.cpu().clone())


def test_tied_packed_weights_are_saved_once(tiny, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    ottava.convert(model, filter=lambda *_: True, weights="packed").save_pretrained(tmp_path)
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "model.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_identical(
        loaded.state_dict(), {k: v.cpu().clone() for k, v in model.state_dict().items()}
    )

    safetensors.torch.save_model(model, tmp_path / "whole.safetensors")
    other = copy.deepcopy(model)
    torch.nn.init.zeros_(other.lm_head.weight)
    safetensors.torch.load_model(other, tmp_path / "whole.safetensors")
    assert torch.equal(other.model.embed_tokens.weight, model.lm_head.weight)


class Unpacking(TorchDispatchMode):
    """Counts the elements that are read from packed weights."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += result.numel() if func is torch.ops.ottava.unpack_weight.default else 0
        return result


def test_saving_an_adapter_reads_nothing_of_the_base(tiny, tmp_path):
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules="all-linear"))
    ottava.convert(model, weights="packed")
    with Unpacking() as unpacking:
        model.save_pretrained(tmp_path)
    assert unpacking.count == 0


def test_a_model_is_unpacked_one_shard_at_a_time(tiny, tmp_path, monkeypatch):
    model = ottava.convert(tiny("llama", num_hidden_layers=6), weights="packed")
    save_file, shards = transformers.modeling_utils.safe_save_file, []

    def watched(tensors, *arguments, **options):
        before = unpacking.count
        save_file(tensors, *arguments, **options)
        shards.append(4 * (unpacking.count - before))
        assert sum(t.nbytes for t in tensors.values()) <= 30_000

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", watched)
    with Unpacking() as unpacking:
        model.save_pretrained(tmp_path, max_shard_size=30_000)
    assert len(shards) > 4
    assert sum(shards) == 4 * unpacking.count > 0
    assert max(shards) <= 30_000
