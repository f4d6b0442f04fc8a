"""Runs a transformer block's own forward with fused operators in place of some children.

The block and its attention keep their code, and with it their masks, caches and rotary positions.
Only their `self` is another object, so nothing in the model is changed, even for a moment.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ottava.fused.conditions import activation_of, are_local, is_watched, layers_obstacle, norm_of
from ottava.fused.functional import Normalized, normalize, run_layers
from ottava.fused.known import kind_of
from ottava.fused.modules import mlp_group, shared_input
from ottava.fused.rotary import with_fused_rotary

# For each half of a block: the norm before it, its module, and any norm after it.
HALVES = {
    "block": (("input_layernorm", "self_attn", None), ("post_attention_layernorm", "mlp", None)),
    "sandwich block": (
        ("input_layernorm", "self_attn", "post_attention_layernorm"),
        ("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    ),
    "byte block": (("attention_norm", "attention", None), ("mlp_norm", "mlp", None)),
}

_LAYER_NAMES = {
    "attention": ("q_proj", "k_proj", "v_proj"),
    "merged attention": ("qkv_proj",),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
    "merged mlp": ("gate_up_proj", "down_proj"),
}

# Another attention function might expect the module itself, not a stand-in.
_ATTENTION_FUNCTIONS = (
    "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3",
    "flash_attention_4",
)  # fmt: skip

# One call with output_hidden_states leaves these hooks for good. They only read an output.
_RECORDERS = "transformers.utils.output_capturing"


class StandIn:
    """A module with some of its children replaced."""

    forward = None  # transformers compares this, to checkpoint a layer only once

    def __init__(self, module: nn.Module, children: dict[str, Callable[..., Any]]) -> None:
        self._stands_for = module
        self._children = children

    def __getattr__(self, name: str) -> Any:
        return self._children[name] if name in self._children else getattr(self._stands_for, name)


def group_of(module: Any) -> tuple[Sequence[Any], str | None]:
    """The layers of an attention or an MLP that fuse, and why they now do not, if they do not."""
    kind = kind_of(type(module))
    if kind not in _LAYER_NAMES:
        return (), "it is of an unknown class"
    layers = [getattr(module, name) for name in _LAYER_NAMES[kind]]
    if is_watched(module, _RECORDERS):
        return layers, "its parent has a hook, or a forward of its own"
    if kind == "attention" and module.config._attn_implementation not in _ATTENTION_FUNCTIONS:
        return layers, "its attention function is not one of transformers' own"
    return mlp_group(module) if kind == "mlp" else (layers, layers_obstacle(layers))


def _norm_alone(module: nn.Module, input: Tensor) -> Any:
    known = norm_of(module, input)
    return module(input) if known is None else normalize(input, known).output


class _Projected:
    """Stands for a layer, and gives its known output if it is called on the known input."""

    def __init__(self, layer: nn.Module, input: Tensor, output: Tensor) -> None:
        self.layer = layer
        self.input: Tensor | None = input
        self.output: Tensor | None = output

    def __call__(self, input: Tensor) -> Any:
        output = self.output if input is self.input else self.layer(input)
        self.input = self.output = None
        return output


class _Half:
    """A norm, and the attention or MLP that takes its output."""

    def __init__(self, norm: nn.Module, module: Any, layers: Sequence[Any]) -> None:
        self.norm = norm
        self.module = module
        self.layers = layers
        self.normalized: Normalized | None = None

    def run_norm(self, input: Tensor) -> Tensor:
        result = shared_input(input, self.norm, self.layers[0])
        self.normalized = result if isinstance(result, Normalized) else None
        return result.output if isinstance(result, Normalized) else result

    def run_module(self, *args: Any, **kwargs: Any) -> Any:
        module, normalized, self.normalized = self.module, self.normalized, None
        input = args[0] if args else kwargs["hidden_states"]
        if not are_local(input, self.layers):
            return module(*args, **kwargs)
        shared = normalized if normalized is not None and normalized.output is input else input
        kind = kind_of(type(module))
        if kind in ("mlp", "merged mlp"):
            activation = activation_of(module.act_fn) if kind == "mlp" else "silu"
            output = run_layers(shared, self.layers, activation)[0]
        else:
            stand_in = self._attention(_LAYER_NAMES[kind], input, shared)
            forward = type(module).forward
            if not torch.compiler.is_compiling():  # the compiler fuses those itself
                forward = with_fused_rotary(forward)
            output = forward(stand_in, *args, **kwargs)
        for recorder in module._forward_hooks.values():
            recorder(module, args, output)
        return output

    def _attention(
        self, names: Sequence[str], input: Tensor, shared: Tensor | Normalized
    ) -> StandIn:
        outputs = run_layers(shared, self.layers)
        children: dict[str, Callable[..., Any]] = {
            name: _Projected(layer, input, output)
            for name, layer, output in zip(names, self.layers, outputs, strict=True)
        }
        for name in ("q_norm", "k_norm"):
            if name in self.module._modules:
                children[name] = partial(_norm_alone, getattr(self.module, name))
        return StandIn(self.module, children)


def rewired(block: nn.Module, original: type[nn.Module]) -> Any:
    """The `self` with which the forward of the block's `original` class runs fused where it can."""
    children: dict[str, Callable[..., Any]] = {}
    for norm_name, name, last_norm_name in HALVES.get(kind_of(original), ()):
        module = getattr(block, name)
        layers, obstacle = group_of(module)
        if obstacle is None:
            half = _Half(getattr(block, norm_name), module, layers)
            children[norm_name], children[name] = half.run_norm, half.run_module
            if last_norm_name is not None:
                children[last_norm_name] = partial(_norm_alone, getattr(block, last_norm_name))
    return StandIn(block, children) if children else block
