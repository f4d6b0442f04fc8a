"""Time ottava's operations beside their peers and their floor."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import torch

from ottava.recipe import RECIPES
from ottava.tools import values
from ottava.tools.bench.case import LAYOUTS, Options, Shape
from ottava.tools.bench.harness import measure
from ottava.tools.bench.report import Report
from ottava.tools.cli import modules_in
from ottava.tools.errors import UsageError

SUITES = "ottava.tools.bench.suites"


def parse_shape(text: str) -> Shape:
    sizes, _, layout = text.partition(":")
    if layout and layout not in LAYOUTS:
        raise ArgumentTypeError(f"the layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
    return Shape(tuple(map(values.count, sizes.split("x"))), layout)


def configure(parser: ArgumentParser) -> None:
    names = ", ".join(modules_in(SUITES))
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{names} (default: all)")
    parser.add_argument(
        "--recipe", type=str.lower, choices=RECIPES, action="append", help="may be repeated"
    )
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        help="such as 4096x4096 or 2048x1024x1024:transposed, for the suites with that many axes; "
        "may be repeated",
    )
    for flag, example in (("--row", "'*both'"), ("--column", "'ottava*'")):
        parser.add_argument(
            flag,
            action="append",
            metavar="GLOB",
            help=f"keep only those that match, such as {example}; may be repeated",
        )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out matching columns, such as '*compiled'; may be repeated",
    )
    parser.add_argument(
        "--quick", action="store_true", help="one small shape, few rounds and nothing compiled"
    )
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        help="of the inputs (default: %(default)s)",
    )
    parser.add_argument(
        "--profile", action="store_true", help="also list each column's longest kernels"
    )
    values.add_device(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def choose_suites(names: Sequence[str]) -> dict[str, ModuleType]:
    suites = modules_in(SUITES)
    for name in names:
        if name not in suites:
            raise UsageError(f"there is no suite {name!r}; choose from {', '.join(suites)}")
    return {name: suites[name] for name in names or suites}


def choose_shapes(
    suites: dict[str, ModuleType], wanted: Sequence[Shape] | None, options: Options
) -> list[tuple[str, Shape]]:
    """Pair each suite with its default shapes, or with those wanted that have as many axes."""
    defaults: dict[str, list[Shape]] = {name: s.shapes(options) for name, s in suites.items()}
    axes = {name: len(shapes[0].sizes) for name, shapes in defaults.items()}
    for shape in wanted or ():
        if len(shape.sizes) not in axes.values():
            examples = ", ".join(f"{name} takes {shapes[0]}" for name, shapes in defaults.items())
            raise UsageError(f"--shape {shape} fits no suite: {examples}")
    return [
        (name, shape)
        for name in suites
        for shape in wanted or defaults[name]
        if len(shape.sizes) == axes[name]
    ]


def matches(name: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def run(arguments: Namespace) -> int:
    recipes = tuple(arguments.recipe or RECIPES)
    dtype = getattr(torch, arguments.dtype)
    options = Options(arguments.device, dtype, recipes, arguments.quick, arguments.profile)
    suites = choose_suites(arguments.suites)
    plan = choose_shapes(suites, arguments.shape, options)
    skip = [*arguments.skip, "*compiled"] if options.quick else arguments.skip
    report = Report(options, arguments.json)
    torch.manual_seed(0)
    results = []
    for name, shape in plan:
        for case in suites[name].cases(shape, options):
            columns = {n: c for n, c in case.contenders.items() if matches(n, arguments.column)}
            if columns and matches(case.name, arguments.row):
                chosen = replace(case, contenders=columns)
                results.append(measure(chosen, options, skip))
                report.add(name, chosen, shape, results[-1])
    if not results:
        raise UsageError("--row and --column leave nothing to time")
    report.print_notes()
    return int(any(result.failed for result in results))
