"""Reading the files of `--data`, a block at a time."""

import json
import os
import resource
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TextIO

from ottava.tools.errors import UsageError

BLOCK = 2**15  # characters

_ADVICE = "save it as UTF-8, or leave it out of --data"
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def text_files(paths: Sequence[Path]) -> list[Path]:
    """List the files at or under the paths; with no paths, the standard library's modules."""
    if not paths:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [file for path in paths for file in (_files_under(path) if path.is_dir() else [path])]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            # A link to a folder above this one would repeat the text without end.
            if not folder.resolve().is_relative_to(entry.resolve()):
                yield from _files_under(entry)
        else:
            yield entry


def usable_memory() -> int:
    """Return this process's share of the machine's or the container's memory, within `ulimit`."""
    shared = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            shared.append(int(Path(file).read_text()))
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min([min(shared) // ranks, *(each for each in own if each != resource.RLIM_INFINITY)])


class Documents:
    """Yields each document as its blocks: a whole file, or one record of JSON Lines.

    Args:
        paths: files and folders.
        cost: the bytes of memory that a byte of text will take.
    """

    def __init__(self, paths: Sequence[Path], cost: int) -> None:
        self.source = ", ".join(map(str, paths)) or "the standard library"
        self._files = text_files(paths)
        self._limit = usable_memory() // cost
        self._read = 0
        self._check_size(sum(file.stat().st_size for file in self._files if file.is_file()))

    def __iter__(self) -> Iterator[Iterable[str]]:
        for file in self._files:
            blocks = self._blocks(file)
            first = next(blocks, "")
            blocks = chain([first], blocks)
            if not _is_json_lines(file, first):
                yield blocks
                continue
            for number, line in enumerate(_lines(blocks), 1):
                if line.strip():
                    text = _text_field(line, f"{file}, line {number},")
                    yield (text[at : at + BLOCK] for at in range(0, len(text), BLOCK))

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise UsageError(
                f"{self.source} is too large: the memory here has room for "
                f"{self._limit / 1e6:,.0f} MB of text, so give --data less"
            )

    def _blocks(self, file: Path) -> Iterator[str]:
        """Read UTF-8, without its byte-order mark and with plain line ends."""
        before = self._read
        try:
            with _open(file) as stream:
                while block := _read(stream, file):
                    self._read += len(block.encode())
                    self._check_size(self._read)  # a pipe has no size beforehand
                    yield block
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        if self._read == before and file.is_fifo():
            raise UsageError(f"{file} is a pipe that nothing writes to")


def _open(file: Path) -> TextIO:
    """Open a file without waiting, as `open` would for ever on a pipe that has no writer."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return os.fdopen(descriptor, encoding="utf-8-sig")


def _read(stream: TextIO, file: Path) -> str:
    try:
        block = stream.read(BLOCK)
    except UnicodeDecodeError as error:
        unread = len(error.object) - error.start
        place = f" (at byte {stream.buffer.tell() - unread})" if stream.seekable() else ""
        raise UsageError(f"{file} is not UTF-8 text{place}: {_ADVICE}") from None
    if "\0" in block:
        raise UsageError(f"{file} is not UTF-8 text (it holds NUL bytes): {_ADVICE}")
    return block


def _is_json_lines(file: Path, first_block: str) -> bool:
    """Data sets also come as .json or through a pipe, so a first record with text counts too."""
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return True
    line = first_block.lstrip().partition("\n")[0]
    return line.startswith('{"') and '"text":' in line


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    started: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            line, started = "".join([*started, end]), []
            yield line
        started.append(rest)
    yield "".join(started)


def _text_field(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise UsageError(f"{place} is not a record of JSON Lines: {reason}") from None
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str):
        raise UsageError(f'{place} has no "text" field with a string to train on')
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{place} has half of a surrogate pair, which is not text") from None
    return text
