"""A report as a figure: a line for each layer, and a panel for each measure."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

# Okabe and Ito's colours, which colour-blind readers tell apart; shapes repeat the distinction.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#777777")
_MARKERS = "osD^"
_OPERANDS = ("input", "weight", "grad_output", "other")
_GEMMS = ("output", "grad_input", "grad_weight", "other")
_LEAST_SHARE = 1e-4
_PANELS_INCHES, _LETTER_INCHES = 9.5, 0.08

Point = tuple[str, str, float]  # a layer, one of its operands or GEMMs, and a value


def report_figure(
    operands: Sequence[Any], products: Sequence[Any], against: str, layers: int
) -> Figure:
    """Shows the `layers` worst layers of a Report's rows, the worst on top."""
    names = list(dict.fromkeys([*(r.layer for r in operands), *(r.layer for r in products)]))
    names = names[:layers]
    width = _PANELS_INCHES + _LETTER_INCHES * max(map(len, names), default=0)
    figure = Figure(figsize=(width, 1.5 + 0.3 * max(len(names), 3)), layout="constrained")
    snr, underflow, saturation, error = figure.subplots(
        1, 4, sharey=True, gridspec_kw={"wspace": 0.08}
    )

    _draw(snr, names, _OPERANDS, ((r.layer, r.operand, r.typical_snr) for r in operands))
    snr.set(title="Typical signal to noise", xlabel="dB; higher is better")
    snr.set_xlim(0, max([35.0, *(min(row.typical_snr, 48.0) + 2 for row in operands)]))
    for axes, measure in ((underflow, "underflow"), (saturation, "saturation")):
        _draw(axes, names, _OPERANDS, ((r.layer, r.operand, getattr(r, measure)) for r in operands))
        axes.set_xscale("symlog", linthresh=_LEAST_SHARE)
        axes.set(title=measure.capitalize(), xlabel="share of values", xlim=(-_LEAST_SHARE / 3, 1))
        axes.set_xticks([0, _LEAST_SHARE, 1e-2, 1], ["0", "0.01%", "1%", "100%"])
        axes.xaxis.set_minor_locator(NullLocator())

    _draw(error, names, _GEMMS, ((r.layer, r.product, r.relative_error) for r in products))
    baseline = "unquantised" if against == "bf16" else "the CPU reference"
    error.set(title="Worst product error", xlabel=f"against {baseline}")
    error.set_xlim(0, 1.1 * max([1e-9, *(row.relative_error for row in products)]))
    error.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.2g}%"))
    error.locator_params(axis="x", nbins=4)

    snr.set_yticks(range(len(names)), names, parse_math=False)
    snr.set_ylim(max(len(names), 1) - 0.5, -0.5)
    figure.legend(handles=snr.collections, loc="outside lower left", ncols=4, frameon=False)
    figure.legend(handles=error.collections, loc="outside lower right", ncols=4, frameon=False)
    return figure


def _draw(axes: Axes, names: list[str], parts: tuple[str, ...], points: Iterable[Point]) -> None:
    shown = [point for point in points if point[0] in names]
    for i, part in enumerate(parts):
        spots = [(value, names.index(name) + (i - 1) / 5) for name, p, value in shown if p == part]
        if spots:
            x, y = zip(*spots, strict=True)
            axes.scatter(x, y, s=22, color=COLOURS[i], marker=_MARKERS[i], label=part, zorder=2)
    plain_grid(axes)


def plain_grid(axes: Axes) -> None:
    """Replaces the frame and the ticks with a faint grid."""
    axes.grid(color="#e5e5e5")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
