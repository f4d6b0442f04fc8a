"""summary: what runs in FP8, what does not, and why."""

from dataclasses import dataclass

from torch import nn

from ottava._ops import ops
from ottava.layer import Float8Layer
from ottava.selection import candidates, obstacles


@dataclass(frozen=True)
class LayerSummary:
    """One linear layer. `recipe` is None for a layer in high precision."""

    name: str
    shape: tuple[int, ...]
    recipe: str | None
    note: str
    parameters: int
    bytes: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table; `layers` holds the same as data."""

    layers: tuple[LayerSummary, ...]

    def __repr__(self) -> str:
        rows = [("layer", "shape", "recipe", "bytes", "note")] + [
            (
                layer.name or "(root)",
                "x".join(map(str, layer.shape)),
                layer.recipe or "high precision",
                f"{layer.bytes:,}",
                layer.note,
            )
            for layer in self.layers
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        fp8 = [layer for layer in self.layers if layer.recipe]
        total = sum(layer.parameters for layer in self.layers)
        share = sum(layer.parameters for layer in fp8) / max(total, 1)
        lines.append(
            f"{len(fp8)} of {len(self.layers)} linear layers run in FP8, "
            f"with {share:.0%} of their parameters."
        )
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """Describes each of a model's linear layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"summary takes an nn.Module, not {type(model).__name__}")
    blocked = obstacles(model)
    return Summary(
        tuple(
            _describe(layer, names[0], blocked.get(layer))
            for layer, names in candidates(model).items()
        )
    )


def _describe(layer: nn.Module, name: str, obstacle: str | None) -> LayerSummary:
    held = [p for p in layer.parameters() if not nn.parameter.is_lazy(p)]
    recipe, note = None, obstacle or vars(layer).get("_fp8_skipped", "not converted")
    if isinstance(layer, Float8Layer) and obstacle is None:
        recipe, note = str(layer.recipe), _how_it_runs(layer)
    return LayerSummary(
        name,
        (layer.out_features, layer.in_features),  # type: ignore[arg-type]
        recipe,
        note,
        sum(p.numel() for p in held),
        sum(p.numel() * p.element_size() for p in held),
    )


def _how_it_runs(layer: Float8Layer) -> str:
    device = next(layer.parameters()).device
    if device.type == "meta":
        return "not on a device yet"
    running = layer.recipe.on(device)
    native = ops.native_products(running.text, device)
    if native == 0:
        return f"FP8 values, decoded for the product on {device.type}"
    note = "FP8 tensor cores" if native == 3 else f"FP8 tensor cores for {native} of 3 products"
    return note if running == layer.recipe else f"{note}, MX exponents folded"
