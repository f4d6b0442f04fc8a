"""The JSON Lines log: one record a step."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ottava.tools.errors import UsageError

Record = dict[str, float]


@contextmanager
def open_log(path: Path | None, steps_done: int) -> Iterator[Callable[[Record], object]]:
    """Yield a function that logs a record. The records of steps already done are kept."""
    if path is None:
        yield lambda record: None
        return
    kept = _bytes_up_to(path, steps_done) if steps_done and path.is_file() else 0
    # Unbuffered, so that closing it after a failed write does not fail again.
    with path.open("ab" if kept else "wb", buffering=0) as file:
        if kept:
            file.truncate(kept)

        def log(record: Record) -> None:
            line = (json.dumps(record) + "\n").encode()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None

        yield log


def is_log(path: Path) -> bool:
    """Tell whether a file starts as this command's logs do."""
    with path.open("rb") as file:
        return re.match(rb'\{"step": \d+, "loss": ', file.read(64)) is not None


def _bytes_up_to(path: Path, step: int) -> int:
    """Measure the part of a log that a run resumed after `step` will not write again."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                raise UsageError(f"{path} is not a log of ottava train") from None
            size += len(line)
    return size
