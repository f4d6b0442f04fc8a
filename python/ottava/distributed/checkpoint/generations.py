"""The numbered subfolders of a checkpoint, one for each save, and which of them may be removed.

A save starts by putting a marker with the subfolder's own name into it, and counts from when its
index is in place. A subfolder without that marker is someone else's, or a copy that they made.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from ottava.distributed.checkpoint import index

_NAME = re.compile(r"save-([0-9]+)")
_DATA_FILE = re.compile(r"__[0-9]+_0\.distcp")


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def numbered(root: Path) -> dict[Path, int]:
    """Each entry that is named like a save, with its number, the latest first."""
    matches = ((entry, _NAME.fullmatch(entry.name)) for entry in root.iterdir())
    found = ((entry, int(match[1])) for entry, match in matches if match)
    return dict(sorted(found, key=lambda pair: -pair[1]))


def begin(root: Path) -> Path:
    """Makes the next subfolder, after clearing away what killed saves have left."""
    root.mkdir(parents=True, exist_ok=True)
    older = numbered(root)
    for each in older:
        if _is_marked(each) and not (each / index.FILE).exists():
            remove(each)
    folder = root / f"save-{max(older.values(), default=0) + 1}"
    folder.mkdir()
    try:
        _marker(folder).touch()
    except OSError:
        folder.rmdir()
        raise
    return folder


def remove_older(folder: Path) -> None:
    """Removes the earlier saves, once this one would outlast a power cut."""
    for each in (folder, folder.parent):
        with suppress(OSError):  # some network file systems cannot sync a folder
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    for each in numbered(folder.parent):
        if each != folder and (_is_marked(each) or _is_version_1(each)):
            remove(each)


def remove(folder: Path) -> None:
    """Removes a save's own files, and the subfolder unless it holds others."""
    (folder / index.FILE).unlink(missing_ok=True)
    for file in folder.iterdir():
        if file.name == index.PARTIAL_FILE or _DATA_FILE.fullmatch(file.name):
            file.unlink()
    _marker(folder).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def is_ottavas(found: index.Index) -> bool:
    """Whether ottava wrote this index, rather than other code that uses PyTorch's checkpoints."""
    return found.has_checksums or (
        {"version", "extra"} <= found.entries.keys()
        and all(
            key.partition(".")[0] in ("version", "extra", "model", "options", "state")
            for key in found.entries
        )
    )


def _marker(folder: Path) -> Path:
    return folder / f".ottava-{folder.name}"


def _is_marked(folder: Path) -> bool:
    return not folder.is_symlink() and os.access(_marker(folder), os.F_OK)


def _is_version_1(folder: Path) -> bool:
    """Recognises a save of version 1, which has no marker, by the folder's name in its index."""
    try:
        found = index.read(folder)
    except Exception:
        return False
    is_in_place = found.name == folder.name and not folder.is_symlink()
    return is_in_place and is_ottavas(found) and not found.has_checksums
