"""Where a run writes, checked before any training."""

import os
import shutil
from argparse import Namespace
from itertools import count
from pathlib import Path

from ottava.tools.errors import UsageError
from ottava.tools.train.log import is_log
from ottava.tools.train.text import text_files


def check_room(output: Path, size: int) -> None:
    """Refuse a disk that could not take the tuned model."""
    disk = shutil.disk_usage(output.parent)
    if disk.total and disk.free < size:  # a mounted bucket may report no size at all
        raise UsageError(
            f"{output} needs {size / 1e6:,.0f} MB, and its disk has {disk.free / 1e6:,.0f} free: "
            "choose another --output"
        )


def unused_page() -> Path:
    pages = (Path(f"compare-{number}.html") for number in count(1))
    return next(page for page in pages if not page.exists())


def model_output(arguments: Namespace, is_finished: bool) -> Path | None:
    """Return the folder for the tuned model, after refusing one that could not take it."""
    if arguments.model is None:
        if arguments.output:
            raise UsageError("--output needs --model; --save writes a checkpoint")
        return None
    if not (is_finished or arguments.save):
        raise UsageError("--stop-at needs --save here, or the tuned model would be lost")
    name = Path(arguments.model).resolve().name
    output = Path(arguments.output or f"{name}-tuned").resolve()
    if os.fsencode(output).decode(errors="replace") != str(output):
        raise UsageError(f"transformers needs a UTF-8 name, not {output}: choose another --output")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UsageError(f"{output} exists: choose another --output")
    if any(output.is_relative_to(source.resolve()) for source in arguments.data):
        raise UsageError(f"{output} is inside --data, where a later run would train on it")
    for other in filter(None, (arguments.save, arguments.log, arguments.page)):
        if other.resolve().is_relative_to(output):
            raise UsageError(f"{other} is inside --output, which holds the model alone")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise UsageError(f"cannot write in {output.parent}")
    return output if is_finished else None


def check_outputs(arguments: Namespace) -> None:
    """Refuse, before any training, an output that cannot be written or would destroy something."""
    if arguments.page and not arguments.compare:
        raise UsageError("--page needs --compare")
    named_page = arguments.page or (unused_page() if arguments.compare else None)
    save, log, resume, page = (
        path and path.resolve()
        for path in (arguments.save, arguments.log, arguments.resume, named_page)
    )
    if arguments.save_every and not save:
        raise UsageError("--save-every needs --save")
    if save and save.exists() and save != resume:
        raise UsageError(f"{arguments.save} exists: --resume from it, or --save elsewhere")
    used = {save, resume, *(file.resolve() for file in text_files(arguments.data))}
    if log and log in used:
        raise UsageError(f"--log would overwrite {arguments.log}, which this run uses")
    if page and page in used | {log}:
        raise UsageError(f"--page would overwrite {named_page}, which this run uses")
    for flag, path, is_ours in (("--log", log, is_log), ("--page", page, _is_page)):
        if path and path.is_file() and path.stat().st_size and not is_ours(path):
            raise UsageError(f"{flag} would overwrite {path}, which is not a {flag[2:]} of a run")
    if page and page.is_dir():
        raise UsageError(f"--page {named_page} is a folder")
    for flag, output in (("--save", save), ("--log", log), ("--page", page)):
        if output and any(output.is_relative_to(source.resolve()) for source in arguments.data):
            raise UsageError(
                f"{output} is inside --data, where a later run would train on it: "
                f"give {flag} another place"
            )
    for output in filter(None, (arguments.save, arguments.log, named_page)):
        output.parent.mkdir(parents=True, exist_ok=True)
    for flag, output in (("--save", save), ("--page", page)):
        if output and not os.access(output.parent, os.W_OK):
            raise UsageError(f"cannot write in {output.parent}: give {flag} another place")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>ottava: " in file.read(256)
