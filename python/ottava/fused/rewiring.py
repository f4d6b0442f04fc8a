"""Runs a transformer block's own forward with fused operators in place of some children.

The block and its attention keep their code, and with it their masks, caches and RoPE.
Only their `self` is another object, so nothing in the model is changed, even for a moment.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ottava._torch.modules import forward_hooks
from ottava.fused.conditions import activation_of, are_local, is_watched, layers_obstacle, norm_of
from ottava.fused.functional import Normalized, normalize, run_layers
from ottava.fused.modules import mlp_group, shared_input
from ottava.fused.registry import MLP, Attention, Block, Forward, Sublayer, meaning_of


class StandIn:
    """A module with some of its children replaced."""

    forward = None  # some trainers compare this, to checkpoint a layer only once

    def __init__(self, module: nn.Module, children: dict[str, Forward]) -> None:
        self._stands_for = module
        self._children = children

    def __getattr__(self, name: str) -> object:
        return self._children[name] if name in self._children else getattr(self._stands_for, name)


def group_of(module: Any) -> tuple[Sequence[Any], str | None]:
    """The layers of an attention or an MLP that fuse, and why they now do not, if they do not."""
    meaning = meaning_of(type(module))
    if not isinstance(meaning, (Attention, MLP)):
        return (), "it is of an unknown class"
    layers = [getattr(module, name) for name in meaning.layer_names]
    if is_watched(module, allow_readers=True):
        return layers, "its parent has a hook, or a forward of its own"
    if isinstance(meaning, MLP):
        return (
            mlp_group(module) if meaning.activation is None else (layers, layers_obstacle(layers))
        )
    own = None if meaning.obstacle is None else meaning.obstacle(module)
    return layers, own or layers_obstacle(layers)


def sublayers_of(block: type[nn.Module]) -> tuple[Sublayer, ...]:
    meaning = meaning_of(block)
    return meaning.sublayers if isinstance(meaning, Block) else ()


def _norm_alone(module: nn.Module, input: Tensor) -> object:
    known = norm_of(module, input)
    return module(input) if known is None else normalize(input, known).output


class _Projected:
    """Stands for a layer, and gives its known output if it is called on the known input."""

    def __init__(self, layer: nn.Module, input: Tensor, output: Tensor) -> None:
        self.layer = layer
        self.input: Tensor | None = input
        self.output: Tensor | None = output

    def __call__(self, input: Tensor) -> object:
        output = self.output if input is self.input else self.layer(input)
        self.input = self.output = None
        return output


class _FusedSublayer:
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

    def run_module(self, *args: Any, **kwargs: Any) -> object:
        module, normalized, self.normalized = self.module, self.normalized, None
        input = args[0] if args else kwargs["hidden_states"]
        if not are_local(input, self.layers):
            return module(*args, **kwargs)
        shared = normalized if normalized is not None and normalized.output is input else input
        meaning = meaning_of(type(module))
        if isinstance(meaning, MLP):
            activation = meaning.activation or activation_of(module.act_fn)
            output = run_layers(shared, self.layers, activation)[0]
        else:
            assert isinstance(meaning, Attention)
            stand_in = self._attention(meaning.layer_names, input, shared)
            forward = type(module).forward
            if not torch.compiler.is_compiling() and meaning.eager_forward:
                forward = meaning.eager_forward(forward)
            output = forward(stand_in, *args, **kwargs)
        for recorder in forward_hooks(module):
            recorder(module, args, output)
        return output

    def _attention(
        self, names: Sequence[str], input: Tensor, shared: Tensor | Normalized
    ) -> StandIn:
        outputs = run_layers(shared, self.layers)
        children: dict[str, Forward] = {
            name: _Projected(layer, input, output)
            for name, layer, output in zip(names, self.layers, outputs, strict=True)
        }
        for name in ("q_norm", "k_norm"):
            if isinstance(getattr(self.module, name, None), nn.Module):
                children[name] = partial(_norm_alone, getattr(self.module, name))
        return StandIn(self.module, children)


def rewired(block: nn.Module, original: type[nn.Module]) -> Any:
    """The `self` with which the forward of the block's `original` class runs fused where it can."""
    children: dict[str, Forward] = {}
    for sublayer in sublayers_of(original):
        module = getattr(block, sublayer.module)
        layers, obstacle = group_of(module)
        if obstacle is None:
            fused = _FusedSublayer(getattr(block, sublayer.norm), module, layers)
            children[sublayer.norm], children[sublayer.module] = fused.run_norm, fused.run_module
            if (name := sublayer.last_norm) is not None:
                children[name] = partial(_norm_alone, getattr(block, name))
    return StandIn(block, children) if children else block
