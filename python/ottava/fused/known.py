"""The classes whose meaning is known exactly, told by name and code without importing them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
}

_KINDS = {
    "torch.nn.modules.normalization.RMSNorm": "torch norm",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.GELU": "gelu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.PytorchGELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "ottava.fused.modules.RMSNorm": "torch norm",
    "ottava.train.model.Block": "byte block",
    "ottava.train.model.Attention": "merged attention",
    "ottava.train.model.SwiGLU": "merged mlp",
} | {
    f"transformers.models.{folder}.modeling_{folder}.{prefix}{suffix}": kind
    for folder, prefix in _FAMILIES.items()
    for suffix, kind in (
        ("DecoderLayer", "sandwich block" if folder in ("gemma2", "gemma3") else "block"),
        ("Attention", "attention"),
        ("MLP", "mlp"),
        ("RMSNorm", "gemma norm" if folder.startswith("gemma") else "llama norm"),
    )
}

# These kinds' forward is replaced, not run. If a release of transformers makes one use another
# name, it may mean something else.
_NAMES_USED = {
    "mlp": "down_proj act_fn gate_proj up_proj",
    "llama norm": "dtype to torch float32 pow mean rsqrt variance_epsilon weight",
    "gemma norm": "_norm float weight type_as",
}

# Where this package is installed, transformers has it wrap each attention's forward.
_KERNELS = "kernels"


@cache
def _kind(cls: Any, forward: Callable[..., Any]) -> str | None:
    kind = _KINDS.get(f"{cls.__module__}.{cls.__qualname__}")
    if kind is None or not _is_from(cls.__module__.partition(".")[0], forward):
        return None
    if kind in _NAMES_USED and set(forward.__code__.co_names) != set(_NAMES_USED[kind].split()):
        return None
    return kind


def _is_from(package: str, function: Any) -> bool:
    """Whether a function and all that it wraps are the package's own, rather than a patch."""
    while function is not None:
        origin = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        if origin != package and not (origin == _KERNELS and hasattr(function, "__wrapped__")):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_transformers_own(function: Any) -> bool:
    """Whether a function is unpatched. The `kernels` package turns some into modules."""
    if isinstance(function, torch.nn.Module):
        return type(function).__module__.startswith("transformers.")
    return function is not None and _is_from("transformers", function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def kind_of(cls: Any) -> str | None:
    """What a class computes. None for any other class, for a subclass, and for a patched one."""
    return _kind(cls, cls.forward)


# After a graph break the compiler would take it for a frame of its own, and warn about the cache.
skip_code(kind_of.__code__)
