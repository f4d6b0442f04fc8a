"""Tiny random models of each family. Nothing is downloaded."""

import string

import pytest
import tokenizers
import torch
import transformers

TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BODY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = TOKENS | BODY | {"num_key_value_heads": 1, "head_dim": 16}
MIXTURE = DECODER | {"num_experts_per_tok": 2}
QWEN_MIXTURE = MIXTURE | {"num_experts": 4, "moe_intermediate_size": 24}

FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma3": ("Gemma3ForCausalLM", DECODER),
    "gpt2": (
        "GPT2LMHeadModel",
        TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
    ),
    "bert": ("BertForMaskedLM", TOKENS | BODY),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS
        | {
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": (
        "ViTForImageClassification",
        BODY | {"image_size": 16, "patch_size": 4, "num_labels": 5},
    ),
    "mixtral": ("MixtralForCausalLM", MIXTURE | {"num_local_experts": 4}),
    "qwen2-moe": ("Qwen2MoeForCausalLM", QWEN_MIXTURE | {"shared_expert_intermediate_size": 24}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN_MIXTURE),
    "gpt-oss": ("GptOssForCausalLM", MIXTURE | {"num_local_experts": 4}),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def tiny(device):
    """Builds a family's model, without dropout."""

    def build(family, **changes):
        name, settings = FAMILIES[family]
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**settings | changes)).to(device).eval()

    return build


@pytest.fixture
def batch(device):
    """Makes a model's inputs and labels, the same at each call."""

    def make(model):
        generator = torch.Generator().manual_seed(1)
        if model.config.model_type == "vit":
            images = torch.randn(4, 3, 16, 16, generator=generator)
            return {"pixel_values": images.to(device), "labels": torch.arange(4, device=device)}
        tokens = torch.randint(3, 96, (3, 11), generator=generator).to(device)
        return {"input_ids": tokens, "labels": tokens}

    return make


@pytest.fixture
def saved(tiny, tmp_path):
    """Saves a family's model with a tokenizer of single characters, and returns the folder."""

    def save(family):
        symbols = ["<pad>", "<s>", "</s>", "Ġ", "Ċ", *string.ascii_letters, ".", ","]
        vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
        for part in (tiny(family), tokenizer):
            part.save_pretrained(tmp_path / family)
        return tmp_path / family

    return save


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("The quick brown fox jumps over the lazy dog.\n" * 60)
    return path
