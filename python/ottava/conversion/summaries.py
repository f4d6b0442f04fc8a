"""summary: what runs in FP8, what does not, and why."""

from dataclasses import dataclass

from torch import Tensor, nn

from ottava import _hooks
from ottava._ops import ops
from ottava._torch.dtensor import local_part
from ottava._torch.modules import own_parameters
from ottava._torch.process_groups import is_distributed
from ottava.conversion.break_even import TOO_SMALL
from ottava.conversion.selection import (
    candidates,
    is_excluded,
    obstacles,
    small_layers,
    weight_names,
    weight_shape,
)
from ottava.conversion.tables import aligned
from ottava.fused import fusion_notes
from ottava.nn.checks import require_module
from ottava.nn.foreign import is_foreign
from ottava.nn.layer import Float8Layer
from ottava.weights import Float8Weight, mode_of
from ottava.weights.cached import Cached


@dataclass(frozen=True)
class LayerSummary:
    """One linear layer.

    Attributes:
        shape: the stored shape of its first weight.
        recipe: None for a layer in high precision.
        bytes: what its parameters hold in this process, FP8 operands included.
        weights: "plain", "cached" or "packed".
        hits: how often a cached FP8 operand was used again.
        misses: how often one was cast.
        too_small: whether FP8 cannot make it faster, even on FP8 tensor cores.
    """

    name: str
    shape: tuple[int, ...]
    recipe: str | None
    note: str
    parameters: int
    bytes: int
    weights: str
    hits: int
    misses: int
    too_small: bool


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table; `layers` holds the same as data."""

    layers: tuple[LayerSummary, ...]

    def __repr__(self) -> str:
        rows = [("layer", "shape", "recipe", "weights", "bytes", "hits", "misses", "note")] + [
            (
                layer.name or "(root)",
                "x".join(map(str, layer.shape)),
                layer.recipe or "high precision",
                layer.weights,
                f"{layer.bytes:,}",
                f"{layer.hits:,}" if layer.weights == "cached" else "",
                f"{layer.misses:,}" if layer.weights == "cached" else "",
                layer.note,
            )
            for layer in self.layers
        ]
        filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
        lines = aligned(list(zip(*filled, strict=True)))
        fp8 = [layer for layer in self.layers if layer.recipe]
        total = sum(layer.parameters for layer in self.layers)
        share = sum(layer.parameters for layer in fp8) / max(total, 1)
        lines.append(
            f"{len(fp8)} of {len(self.layers)} linear layers run in FP8, "
            f"with {share:.0%} of their parameters."
        )
        if small := sum(layer.too_small for layer in fp8):
            lines.append(
                f"Too small to gain speed, even on FP8 tensor cores: {small} of those. "
                "See convert(exclude_small=True)."
            )
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """Describes each of a model's linear layers."""
    require_module(model, "summary")
    blocked, fusion = obstacles(model), fusion_notes(model)
    small = small_layers(model, {each for each in model.modules() if isinstance(each, Float8Layer)})
    return Summary(
        tuple(
            _describe(layer, names[0], blocked.get(layer), fusion.get(layer), layer in small)
            for layer, names in candidates(model).items()
        )
    )


def _describe(
    layer: nn.Module, name: str, obstacle: str | None, fusion: str | None, small: bool
) -> LayerSummary:
    held = [p for p in layer.parameters() if not nn.parameter.is_lazy(p)]
    recipe, note = None, obstacle or vars(layer).get("_fp8_skipped", "not converted")
    if isinstance(layer, Float8Layer) and obstacle is None and not is_excluded(layer):
        recipe, note = str(layer.recipe), _how_it_runs(layer)
        note += f"; {TOO_SMALL}" if small else ""
        note += f"; {fusion}" if fusion else ""
    # Reading a parametrised weight as an attribute would compute it.
    weights = [
        p for key in weight_names(layer) if (p := own_parameters(layer).get(key)) is not None
    ]
    stores = [part.store for part in map(local_part, weights) if isinstance(part, Float8Weight)]
    caches = [store for store in stores if isinstance(store, Cached)]
    # FSDP2 gathers from FP8 copies of a shard, which it casts and reuses in the same way.
    sharded = [_hooks.call("shard_usage", each) for each in caches] if is_distributed() else []
    counts = [cache.reuse() for cache in caches] + [reuse for reuse, _ in sharded]
    if any(cache.is_lent() for cache in caches):
        note += "; cast at each use while another tensor, such as a state dict's, shares its memory"
    return LayerSummary(
        name,
        weight_shape(layer),
        recipe,
        note,
        sum(p.numel() for p in held),
        sum(map(_bytes, held)) + sum(size for _, size in sharded),
        mode_of(weights[0]) if weights else "plain",
        sum(count.hits for count in counts),
        sum(count.misses for count in counts),
        small or note == TOO_SMALL,
    )


def _bytes(parameter: Tensor) -> int:
    local = local_part(parameter)
    if isinstance(local, Float8Weight):
        return local.store.nbytes
    if is_foreign(local) and hasattr(local, "__tensor_flatten__"):
        return sum(_bytes(getattr(local, name)) for name in local.__tensor_flatten__()[0])
    return local.numel() * local.element_size()


def _how_it_runs(layer: Float8Layer) -> str:
    device = next(layer.parameters()).device
    if device.type == "meta":
        return "not on a device yet"
    running = layer.recipe.on(device)
    native = ops.native_gemms(running.text, device)
    if native == 0:
        return f"FP8 values, decoded for the GEMM on {device.type}"
    note = "FP8 tensor cores" if native == 3 else f"FP8 tensor cores for {native} of 3 GEMMs"
    return note if running == layer.recipe else f"{note}, MX exponents folded"
