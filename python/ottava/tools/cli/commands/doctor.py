"""Show what this machine can run, and check every kernel against the reference."""

import platform
import textwrap
from argparse import ArgumentParser, Namespace
from importlib.resources import files

import torch

import ottava
from ottava._ops import ops
from ottava.tools import values
from ottava.tools.doctor import PROBES


def configure(parser: ArgumentParser) -> None:
    values.add_device(parser)


def run(arguments: Namespace) -> int:
    device = arguments.device
    try:
        print_section("Versions", versions())
        print_section("Back ends", back_ends())
        print_section(f"Recipes on {device}", {r: how_it_runs(r, device) for r in ottava.RECIPES})
    except (RuntimeError, ValueError) as error:
        print(f"ottava cannot run on {device}: {error}")
        return 1

    print(f"Kernels on {device}")
    width = max(map(len, PROBES))
    failures = 0
    for name, probe in PROBES.items():
        torch.manual_seed(0)
        try:
            probe(device)
            outcome = "ok"
        except Exception as error:  # Whatever one kernel does, the others are still checked.
            failures += 1
            outcome = "FAILED\n" + textwrap.indent(str(error), " " * 4)
        print(f"  {name:<{width}}  {outcome}", flush=True)
    if failures:
        print(f"\n{failures} of {len(PROBES)} checks failed. Do not train on {device} as it is.")
        return 1
    print(f"\nAll {len(PROBES)} checks passed.")
    return 0


def print_section(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    print(title, *(f"  {name:<{width}}  {text}" for name, text in rows.items()), "", sep="\n")


def versions() -> dict[str, str]:
    cuda = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return {
        "ottava": ottava.__version__,
        "torch": f"{torch.__version__}, {cuda}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }


def back_ends() -> dict[str, str]:
    gpus = {
        f"cuda:{index}": "{}, compute capability {}.{}".format(
            torch.cuda.get_device_name(index), *torch.cuda.get_device_capability(index)
        )
        for index in range(torch.cuda.device_count())
    }
    built = (files("ottava") / "lib" / "libottava_cuda.so").is_file()
    cuda = "built" if built else "not built, because nvcc was not found or CUDA was turned off"
    return {
        "CPU": f"{ops.cpu_instruction_set()}, threads: {torch.get_num_threads()}",
        "CUDA": cuda if gpus else f"{cuda}; torch sees no GPU",
        **gpus,
    }


def how_it_runs(name: str, device: torch.device) -> str:
    return ottava.summary(ottava.Linear(1, 1, device=device, recipe=name)).layers[0].note
