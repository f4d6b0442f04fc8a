"""The families of transformers whose blocks are known exactly, and so are fused."""

from typing import Any

import torch
from torch import Tensor

from ottava.fused import registry
from ottava.fused.functional import Norm
from ottava.fused.registry import MLP, Attention, Block, RMSNorm, Sublayer
from ottava.integrations.transformers.rope import with_fused_rope


def _llama_norm(module: Any, input: Tensor) -> Norm:
    dtype = input.dtype if input.dtype == module.weight.dtype else torch.float32
    return Norm(module.weight, float(module.variance_epsilon), 0.0, dtype)


def _gemma_norm(module: Any, input: Tensor) -> Norm:
    return Norm(module.weight, float(module.eps), 1.0, input.dtype)


_LLAMA_NORM = RMSNorm(_llama_norm), "dtype to torch float32 pow mean rsqrt variance_epsilon weight"
_GEMMA_NORM = RMSNorm(_gemma_norm), "_norm float weight type_as"

_PRE_NORM = Block(
    (Sublayer("input_layernorm", "self_attn"), Sublayer("post_attention_layernorm", "mlp"))
)
_SANDWICH = Block(
    (
        Sublayer("input_layernorm", "self_attn", "post_attention_layernorm"),
        Sublayer("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    )
)

# By folder: the prefix of its classes, its block and its norm.
_FAMILIES = {
    "llama": ("Llama", _PRE_NORM, _LLAMA_NORM),
    "mistral": ("Mistral", _PRE_NORM, _LLAMA_NORM),
    "mixtral": ("Mixtral", _PRE_NORM, _LLAMA_NORM),
    "qwen2": ("Qwen2", _PRE_NORM, _LLAMA_NORM),
    "qwen2_moe": ("Qwen2Moe", _PRE_NORM, _LLAMA_NORM),
    "qwen3": ("Qwen3", _PRE_NORM, _LLAMA_NORM),
    "qwen3_moe": ("Qwen3Moe", _PRE_NORM, _LLAMA_NORM),
    "gemma": ("Gemma", _PRE_NORM, _GEMMA_NORM),
    "gemma2": ("Gemma2", _SANDWICH, _GEMMA_NORM),
    "gemma3": ("Gemma3", _SANDWICH, _GEMMA_NORM),
}

# Another attention function might expect the module itself, not a stand-in.
_ATTENTION_FUNCTIONS = (
    "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3",
    "flash_attention_4",
)  # fmt: skip


def _attention_obstacle(module: Any) -> str | None:
    function = module.config._attn_implementation  # noqa: SLF001
    is_known = function in _ATTENTION_FUNCTIONS
    return None if is_known else "its attention function is not one of transformers' own"


def register() -> None:
    attention = Attention(("q_proj", "k_proj", "v_proj"), _attention_obstacle, with_fused_rope)
    mlp = MLP(("gate_proj", "up_proj", "down_proj"))
    for folder, (prefix, block, norm) in _FAMILIES.items():
        family = f"transformers.models.{folder}.modeling_{folder}.{prefix}"
        registry.register(f"{family}DecoderLayer", block)
        registry.register(f"{family}Attention", attention)
        registry.register(f"{family}MLP", mlp, "down_proj act_fn gate_proj up_proj")
        registry.register(f"{family}RMSNorm", *norm)
    registry.register("transformers.activations.SiLUActivation", registry.SILU)
    for name in ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"):
        registry.register(f"transformers.activations.{name}", registry.GELU_TANH)
    # Where this package is installed, transformers has it wrap each attention's forward.
    registry.transparent_decorators.add("kernels")
    # One call with output_hidden_states leaves these hooks for good.
    registry.read_only_hooks.add("transformers.utils.output_capturing")
