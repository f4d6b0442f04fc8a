"""The `ottava` command."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from ottava.tools.errors import UsageError


def modules_in(package: str) -> dict[str, ModuleType]:
    """Import every module of a package, so that a new file needs no registration."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return {entry.name: importlib.import_module(f"{package}.{entry.name}") for entry in found}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ottava", description="FP8 training for PyTorch.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = modules_in("ottava.tools.cli.commands")
    for name, command in commands.items():
        purpose = command.__doc__
        command.configure(subparsers.add_parser(name, help=purpose, description=purpose))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # file names need not be in its encoding
            stream.reconfigure(errors="backslashreplace")
    arguments = parser.parse_args(argv)
    try:
        status: int = commands[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, so Python's last flush of the output must go elsewhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError, MemoryError) as error:
        reason = "out of memory" if isinstance(error, MemoryError) else error
        print(f"ottava {arguments.command}: error: {reason}", file=sys.stderr)
        return 2
    return status
