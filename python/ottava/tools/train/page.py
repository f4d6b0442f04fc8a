"""One HTML file, with nothing to fetch, that sets a run beside its twin."""

import io
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ottava._ops import ops
from ottava.checking import Report
from ottava.checking.plots import COLOURS, plain_grid
from ottava.checking.report import number_columns
from ottava.recipe import Recipe
from ottava.tools.train.outcome import Outcome
from ottava.tools.train.settings import BYTE_MODEL_SHAPE, NO_RECIPE, Settings

_MOST_POINTS = 1000

_HOW_TO_READ = (
    "From one batch after the last step, with the worst layer on top. Sound operands have about "
    "31 dB in E4M3 and 25 dB in E5M2, and sound products err by a few percent. Underflow "
    "matters only where it lowers the signal."
)

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1080px;
  margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .2rem } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem }
p { margin: .4rem 0; max-width: 52rem } .note { color: #666 }
code { font-size: 13px; display: inline-block; margin-right: .3em; overflow-wrap: anywhere }
svg { width: 100%; min-width: 640px; height: auto } .wide { overflow-x: auto; margin: .8rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.4rem .2rem 0; border-bottom: 1px solid #e5e5e5; text-align: left;
  white-space: nowrap } .number { text-align: right } summary { cursor: pointer; margin: .4rem 0 }
"""


def render(
    settings: Settings,
    data: Sequence[Path],
    device: torch.device,
    about: str,
    run: Outcome,
    twin: Outcome,
) -> str:
    """Return the page."""
    name = "no FP8 layers" if settings.recipe == NO_RECIPE else settings.recipe
    native = run.report and ops.native_gemms(Recipe.named(name).on(device).text, device)
    flags = " ".join(f"<code>{escape(shlex.join(flag))}</code>" for flag in _flags(settings, data))
    speed_note = (
        "Small layers gain no speed from FP8; try a larger --width."
        if native
        else "This device multiplies this recipe's values in higher precision, so it shows the "
        "accuracy and memory of FP8, not its speed."
    )
    slower = run.result.tokens_per_second < twin.result.tokens_per_second
    parts = [
        f"<h1>{escape(name)} beside high precision</h1>",
        f'<p class="note">{escape(about)}. The twin has the same first weights and batches.</p>',
        _table(_totals(name, run, twin), range(1, 4)),
        f'<p class="note">{escape(speed_note)}</p>'
        if run.report and (slower or not native)
        else "",
        "<h2>Training loss</h2>",
        _svg(_loss_figure(name, run.result.losses, twin.result.losses)),
        *(_layers(run.report, run.fault) if run.report else []),
        f"<h2>Flags</h2><p>{flags}</p>",
    ]
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>ottava: {escape(name)} beside high precision</title>\n<style>{_STYLE}</style>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def _flags(settings: Settings, data: Sequence[Path]) -> list[tuple[str, ...]]:
    """Those that repeat the run."""
    flags: list[tuple[str, ...]] = [("--data", str(path)) for path in data]
    for key, value in asdict(settings).items():
        if value is not None and not (settings.model and key in BYTE_MODEL_SHAPE):
            flag = "--" + key.replace("_", "-")
            flags.append((flag,) if key == "quant_grads" else (flag, str(value)))
    return flags


def _totals(name: str, run: Outcome, twin: Outcome) -> list[tuple[str, ...]]:
    def row(title: str, ours: float, theirs: float, digits: int) -> tuple[str, ...]:
        change = f"{ours / theirs - 1:+.{2 if digits > 2 else 0}%}" if theirs else ""
        return title, f"{ours:,.{digits}f}", f"{theirs:,.{digits}f}", change

    def memory(title: str, ours: int, theirs: int) -> tuple[str, ...]:
        return row(f"{title}, MB", ours / 1e6, theirs / 1e6, 2)

    return [
        ("", name, "twin", "difference"),
        row(
            "Validation loss, nats a token",
            run.result.validation_loss,
            twin.result.validation_loss,
            4,
        ),
        row(
            "Speed, tokens a second", run.result.tokens_per_second, twin.result.tokens_per_second, 0
        ),
        memory("Memory", sum(run.memory.values()), sum(twin.memory.values())),
        *(
            memory(f"\N{EM SPACE}{kind}", size, twin.memory[kind])
            for kind, size in run.memory.items()
        ),
    ]


def _layers(report: Report, fault: str | None) -> list[str]:
    tables = {"cast": report.operand_table(), "product": report.product_table()}
    # As the tables' last column, the advice would lie off the page.
    advice = [(*row[:2], row[-1]) for table in tables.values() for row in table[1:] if row[-1]]
    parts = [
        "<h2>What each layer loses to FP8</h2>",
        f"<p><strong>{escape(fault or report.verdict())}</strong></p>",
        _table([("layer", "part", "advice"), *advice], range(0)) if advice else "",
        f'<p class="note">{_HOW_TO_READ}</p>',
        _svg(report.plot()),
    ]
    for title, table in tables.items():
        rows = _table([row[:-1] for row in table], number_columns(table))
        parts.append(f"<details><summary>Every {title}</summary>{rows}</details>")
    return parts


def _table(rows: Sequence[Sequence[str]], numbers: range) -> str:
    def cell(tag: str, column: int, text: str) -> str:
        kind = ' class="number"' if column in numbers else ""
        return f"<{tag}{kind}>{escape(text)}</{tag}>"

    lines = (
        "".join(cell("td" if i else "th", column, text) for column, text in enumerate(row))
        for i, row in enumerate(rows)
    )
    return '<div class="wide"><table><tr>' + "</tr>\n<tr>".join(lines) + "</tr></table></div>"


def _loss_figure(name: str, losses: list[float], twin_losses: list[float]) -> Figure:
    """A resumed run has only its last losses, and the twin has all."""
    window = max(len(losses) // 50, 1)

    def smooth(values: list[float]) -> tuple[np.ndarray, np.ndarray]:
        means = np.convolve(values, np.full(window, 1 / window), "valid")
        steps = np.arange(len(twin_losses) - len(means), len(twin_losses)) + 1
        stride = -(-len(means) // _MOST_POINTS)
        return steps[::stride], means[::stride]

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    curves, gap = figure.subplots(1, 2)
    marker = "." if len(losses) < 20 else ""
    steps, ours = smooth(losses)
    curves.plot(*smooth(twin_losses), color="#bbbbbb", linewidth=4, marker=marker, label="twin")
    curves.plot(steps, ours, color=COLOURS[0], linewidth=1.2, marker=marker, label=name)
    curves.set_title("Loss" if window == 1 else f"Loss, as a mean over {window} steps")
    curves.legend(frameon=False)
    theirs = smooth(twin_losses[-len(losses) :])[1]
    gap.axhline(0, color="#bbbbbb", linewidth=2)
    gap.plot(steps, ours / np.maximum(theirs, 1e-12) - 1, color=COLOURS[0], marker=marker)
    gap.set_title("Difference from the twin; lower is better")
    gap.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (curves, gap):
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True)
        plain_grid(axes)
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return '<div class="wide"><svg' + text.getvalue().partition("<svg")[2] + "</div>"
