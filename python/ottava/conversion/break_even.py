"""Which layers are too small for FP8 to make them faster on a GPU."""

from collections.abc import Container

from torch import nn

from ottava.fused.conditions import is_watched
from ottava.fused.modules import Projections
from ottava.fused.registry import Attention, meaning_of

TOO_SMALL = "too small to gain speed"

# For each token, FP8 saves time in proportion to inputs x outputs, and its casts cost time in
# proportion to inputs + outputs. They balance at this ratio; see docs/performance.md.
BREAK_EVEN = 576


def too_small(
    model: nn.Module, shapes: dict[nn.Module, tuple[int, ...]], in_fp8: Container[nn.Module]
) -> set[nn.Module]:
    """The layers in `shapes` that are below break-even. Layers that share a cast count as one.

    A group shares none if a layer of it is wrapped or hooked, or if only some are `in_fp8`.
    """
    sides = {layer: shape[-2:] for layer, shape in shapes.items()}
    for module in model.modules():
        group = _sharing_an_input(module)
        is_bare = all(layer in shapes and not is_watched(layer) for layer in group)
        if is_bare and len({layer in in_fp8 for layer in group}) == 1:
            outputs = sum(shapes[layer][0] for layer in group)
            sides |= {layer: (outputs, shapes[layer][1]) for layer in group}
    # A lazy layer has no inputs until it runs.
    return {layer for layer, (a, b) in sides.items() if 0 < a * b < BREAK_EVEN * (a + b)}


def _sharing_an_input(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, Projections):
        return list(module.layers)
    if isinstance(meaning := meaning_of(type(module)), Attention):
        return [layer for name, layer in module.named_children() if name in meaning.layer_names]
    return []
