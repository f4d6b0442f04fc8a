"""Which layers are too small for FP8 to make them faster on a GPU."""

from torch import nn

from ottava.fused.known import kind_of
from ottava.fused.modules import Projections

TOO_SMALL = "too small to gain speed"

# For each token, FP8 saves time in proportion to inputs x outputs, and its casts cost time in
# proportion to inputs + outputs. They balance at this ratio; see docs/performance.md.
BREAK_EVEN = 576

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def too_small(model: nn.Module, shapes: dict[nn.Module, tuple[int, ...]]) -> set[nn.Module]:
    """Those among the layers with these weight shapes. Layers that share a cast count as one."""
    sides = {layer: shape[-2:] for layer, shape in shapes.items()}
    for module in model.modules():
        group = [layer for layer in _sharing_an_input(module) if layer in shapes]
        outputs = sum(shapes[layer][0] for layer in group)
        sides |= {layer: (outputs, shapes[layer][1]) for layer in group}
    return {layer for layer, (a, b) in sides.items() if a * b < BREAK_EVEN * (a + b)}


def _sharing_an_input(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, Projections):
        return list(module.layers)
    if kind_of(type(module)) == "attention":
        return [layer for name, layer in module.named_children() if name in _PROJECTIONS]
    return []
