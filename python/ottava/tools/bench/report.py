"""Results as a table, printed row by row, and as JSON."""

import json
import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ottava.tools.bench.case import Case, Options, Shape
from ottava.tools.bench.harness import Measurement
from ottava.tools.bench.kernels import outside_products

VERSION = 1
LONGEST_KERNELS = 12
PACKAGES = ("ottava", "torch", "torchao", "bitsandbytes", "flashoptim")


def describe_machine(options: Options) -> dict[str, Any]:
    """Return what a reader needs in order to judge the timings."""
    if options.device.type == "cuda":
        hardware = torch.cuda.get_device_name(options.device)
    else:
        hardware = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "device": str(options.device),
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "dtype": options.dtype_name,
        "versions": {
            name: found.version for name in PACKAGES for found in metadata.distributions(name=name)
        },
    }


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def _memory_cells(case: Case, peaks: dict[str, int]) -> Iterator[str]:
    first = next(iter(case.contenders))
    for name in case.contenders:
        if name not in peaks:
            yield ""
            continue
        size = peaks[name]
        text = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
        yield f"{text} ({size / peaks[first]:.2f}x)" if name != first and first in peaks else text


class Report:
    """Shows and stores each row as it is measured, so that an interrupted run loses none."""

    def __init__(self, options: Options, json_path: Path | None) -> None:
        self._machine = describe_machine(options)
        self._json_path = json_path
        self._rows: list[dict[str, Any]] = []
        self._heading: tuple[str, ...] = ()
        self._notes: dict[str, int] = {}
        self._write_json()
        print("{hardware} ({device}), threads: {threads}, dtype: {dtype}".format(**self._machine))
        print("Median times; (2.00x) is twice the time of the row's first column.")

    def add(self, suite: str, case: Case, shape: Shape, result: Measurement) -> None:
        row = {"suite": suite, "name": case.name, "shape": str(shape)}
        self._rows.append(row | {"dtype": self._machine["dtype"]} | asdict(result))
        self._write_json()
        heading = (suite, "shape", *case.contenders, "floor")
        if heading != self._heading:
            self._heading = heading
            print()
            self._print_line(*heading)
        first = next(iter(case.contenders))

        def cell(seconds: float, compare: bool = True) -> str:
            ours = result.seconds.get(first) if compare else None
            return format_seconds(seconds) + (f" ({seconds / ours:.2f}x)" if ours else "")

        cells = [
            cell(result.seconds[name], name != first)
            if name in result.seconds
            else f"[{self._notes.setdefault(result.missing[name], len(self._notes) + 1)}]"
            for name in case.contenders
        ]
        self._print_line(case.name, str(shape), *cells, cell(result.floor_seconds))
        if result.peak_bytes:
            self._print_line("  peak memory", "", *_memory_cells(case, result.peak_bytes), "")
        for name, kernels in result.kernels.items():
            outside = format_seconds(outside_products(kernels))
            print(f"  {name}: {format_seconds(sum(kernels.values()))}, {outside} outside products")
            for kernel, seconds in list(kernels.items())[:LONGEST_KERNELS]:
                print(f"{format_seconds(seconds):>13}  {kernel[:100]}", flush=True)

    def print_notes(self) -> None:
        if self._notes:
            print()
        for note, number in self._notes.items():
            print(f"[{number}] {note}")

    def _print_line(self, name: str, shape: str, *cells: str) -> None:
        widths = [max(len(title), 17 if i else 9) for i, title in enumerate(self._heading[2:])]
        padded = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        print(f"{name:<22} {shape:<25}", *padded, sep="  ", flush=True)

    def _write_json(self) -> None:
        if self._json_path:
            document = {"version": VERSION, "machine": self._machine, "rows": self._rows}
            self._json_path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
