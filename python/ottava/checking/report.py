"""What a check measured, worst first, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ottava.conversion.tables import Table, aligned
from ottava.recipe import Cast, Recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Sound data stays within about a decibel of what its format gives; 3 dB is twice the noise.
NOTABLE_SHORTFALL = 3.0
NOTABLE_FOLDING_ERROR = 0.01
NOTABLE_PRODUCT_ERROR = 0.2  # a sound GEMM's worst call stays under half of this


@dataclass(frozen=True)
class OperandReport:
    """What casting cost one operand of one layer. Ratios are in decibels; shares are of 1."""

    layer: str
    recipe: Recipe | None
    operand: str
    """One of input, weight and grad_output."""
    casts: int
    snr: float
    """The signal-to-noise ratio of all values together, so the largest decide it."""
    typical_snr: float
    """The mean over rows or over columns, whichever is lower: what outliers do to the rest."""
    expected_snr: float
    """What this format gives on Gaussian values."""
    underflow: float
    saturation: float
    saturation_noise: float
    """The share of the noise that saturated values make."""
    folding_error: float
    """The relative difference between folded and exact MX blocks."""

    @property
    def shortfall(self) -> float:
        """The decibels lost beyond the format's own rounding."""
        return max(self.expected_snr - min(self.snr, self.typical_snr), 0.0)

    @property
    def advice(self) -> str:
        """What to do, or nothing."""
        cast: Cast | None = getattr(self.recipe, self.operand, None)
        if self.shortfall < NOTABLE_SHORTFALL:
            return ""
        if cast is None:
            return "exclude the layer"
        if self.saturation_noise > 0.5:
            return 'saturates: use scale="pow2"'
        if cast.block is None:
            return 'wide range: use "blockwise", or exclude the layer'
        if cast.block not in ((1, 32), (32, 1)):
            return 'wide range: use "mxfp8", or exclude the layer'
        return "wide range: exclude the layer"


@dataclass(frozen=True)
class ProductReport:
    """The largest errors over the calls of one GEMM of one layer."""

    layer: str
    recipe: Recipe | None
    product: str
    """One of output, grad_input and grad_weight."""
    calls: int
    partial_calls: int
    """The calls in which an operand was cast elsewhere, so that its loss is not counted."""
    overflows: int
    """Further calls, in which a gradient overflowed under a GradScaler."""
    absolute_error: float
    relative_error: float
    folding_error: float

    @property
    def advice(self) -> str:
        """What to do, or nothing."""
        if self.folding_error > NOTABLE_FOLDING_ERROR:
            return "folding loses on Hopper: use exact=True"
        if self.relative_error <= NOTABLE_PRODUCT_ERROR:
            return ""
        if self.product == "grad_weight":
            return "use high_precision_weight_grad=True, or exclude the layer"
        return "see this layer's operands, or exclude it"


def _severity(row: OperandReport) -> tuple[float, float, float]:
    # Among sound operands the shortfall is chance, and lost values say more.
    notable = row.shortfall if row.advice else 0.0
    return notable, row.underflow + row.saturation, row.shortfall


def _share(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def number_columns(table: Table) -> range:
    """The columns of a report's table that hold numbers: all but three names and the advice."""
    return range(3, len(table[0]) - 1)


class Report:
    """Prints as tables. `operands` and `products` hold the same as data, worst first.

    Attributes:
        unseen_layers: the model's FP8 layers of which no GEMM was checked.
        unchecked_calls: the operator calls in the block that were not recognised as the model's.
    """

    def __init__(
        self,
        against: str,
        operands: Sequence[OperandReport],
        products: Sequence[ProductReport],
        unseen_layers: Sequence[str] = (),
        unchecked_calls: int = 0,
    ) -> None:
        self.against = against
        self.unseen_layers, self.unchecked_calls = tuple(unseen_layers), unchecked_calls
        self.operands = tuple(sorted(operands, key=_severity, reverse=True))
        self.products = tuple(sorted(products, key=lambda row: row.relative_error, reverse=True))

    def as_dict(self, prefix: str = "fp8") -> dict[str, float]:
        """Flat scalars for TensorBoard or W&B, under keys such as "fp8/snr/NAME/input"."""
        gaps = {"unseen_layers": len(self.unseen_layers), "unchecked_calls": self.unchecked_calls}
        scalars = {f"{prefix}/{name}": float(count) for name, count in gaps.items() if count}
        folding = ["folding_error"] if self._folds else []

        def add(row: OperandReport | ProductReport, part: str, *names: str) -> None:
            for name in (*names, *folding):
                scalars.setdefault(f"{prefix}/{name}/{row.layer}/{part}", float(getattr(row, name)))

        for operand in self.operands:
            add(operand, operand.operand, "snr", "typical_snr", "underflow", "saturation")
        for product in self.products:
            add(product, product.product, "absolute_error", "relative_error")
            if product.overflows:
                add(product, product.product, "overflows")
        return scalars

    def plot(self, layers: int = 24) -> "Figure":
        """A matplotlib figure of the worst layers."""
        from ottava.checking.plots import report_figure  # matplotlib is an extra

        return report_figure(self.operands, self.products, self.against, layers)

    def operand_table(self) -> Table:
        """A heading, then a row of text for each operand."""
        heading = ("layer", "operand", "recipe", "SNR dB", "typical", "expected")
        return self._table(
            (*heading, "underflow", "saturated"),
            self.operands,
            [
                (
                    *(row.layer, row.operand, str(row.recipe)),
                    *(f"{snr:.1f}" for snr in (row.snr, row.typical_snr, row.expected_snr)),
                    *map(_share, (row.underflow, row.saturation)),
                )
                for row in self.operands
            ],
        )

    def product_table(self) -> Table:
        """A heading, then a row of text for each GEMM."""
        return self._table(
            ("layer", "product", "recipe", "calls", "max absolute", "max relative"),
            self.products,
            [
                (
                    *(row.layer, row.product, str(row.recipe), f"{row.calls:,}"),
                    f"{row.absolute_error:.1e}",
                    f"{'≥' if row.partial_calls else ''}{row.relative_error:.1e}",
                )
                for row in self.products
            ],
        )

    def verdict(self) -> str:
        """One sentence on the whole model, and one on each kind of work that was not checked."""
        sentences = [self._finding()]
        if self.products and (unseen := self.unseen_layers):
            rest = f" and {len(unseen) - 3} more" if len(unseen) > 3 else ""
            sentences.append(f"No product was seen of {', '.join(unseen[:3])}{rest}.")
        if self.unchecked_calls:
            sentences.append(
                f"FP8 calls not checked: {self.unchecked_calls:,}. They belong to another model or "
                "to a forward pass before the block, or their layer could not be told."
            )
        return " ".join(sentences)

    def _finding(self) -> str:
        rows: list[OperandReport | ProductReport] = [*self.operands, *self.products]
        layers = {row.layer for row in rows}
        hurt = list(dict.fromkeys(row.layer for row in rows if row.advice))
        if not layers:
            return "No FP8 work was seen."
        if not hurt:
            return f"No layer needs attention, of {len(layers)} checked."
        return f"Look first at {hurt[0]}: there is advice for {len(hurt)} of {len(layers)} layers."

    def text(self, rows: int | None = 12) -> str:
        """Both tables, each cut to its worst `rows`; None shows all."""
        baseline = "unquantised product" if self.against == "bf16" else "CPU reference"
        lines = []
        for title, table in (
            ("Casts, worst first", self.operand_table()),
            (f"Products against the {baseline}, worst first", self.product_table()),
        ):
            shown = table if rows is None else table[: rows + 1]
            rest = [f"and {len(table) - len(shown)} more"] if len(shown) < len(table) else []
            if len(table) > 1:
                lines += [title, *aligned(shown, number_columns(table)), *rest, ""]
        if overflows := sum(row.overflows for row in self.products):
            lines.append(f"Left out: {overflows:,} products that the loss scale made overflow.")
        return "\n".join([*lines, self.verdict()])

    def __repr__(self) -> str:
        return self.text()

    @property
    def _folds(self) -> bool:
        recipes = {row.recipe for row in self.products}
        return any(recipe and recipe.folded() != recipe for recipe in recipes)

    def _table(
        self, heading: tuple[str, ...], rows: Sequence[OperandReport | ProductReport], cells: Table
    ) -> Table:
        folds = int(self._folds)
        return [(*heading, *["folding"] * folds, "advice")] + [
            (*line, *[f"{row.folding_error:.1e}"] * folds, row.advice)
            for row, line in zip(rows, cells, strict=True)
        ]
