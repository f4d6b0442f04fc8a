"""Where each piece of a save lies: torch.distributed.checkpoint's metadata, with checksums.

Version 2 adds a CRC-32 for each piece, and ends the file with its own. Pickle stops before those
four bytes, so PyTorch's tools still read it.
"""

import io
import os
import pickle
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata

from ottava._torch.dcp import StorageInfo

FILE = ".metadata"
PARTIAL_FILE = ".metadata.tmp"

_HARMLESS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    (StorageInfo.__module__, StorageInfo.__name__),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}

Window = tuple[tuple[int, ...], tuple[int, ...]]  # a box in a tensor: its sizes and its offsets


class Piece(NamedTuple):
    """One torch.save archive inside a file: a window of a tensor, or any other value whole."""

    window: Window | None
    file: str
    start: int
    length: int
    checksum: int | None


class Entry(NamedTuple):
    """What is stored under a key. Only a tensor has a shape and a dtype."""

    pieces: list[Piece]
    shape: torch.Size | None = None
    dtype: torch.dtype | None = None


class Index(NamedTuple):
    """A save's table of contents. `name` is what its folder was called when it was written."""

    entries: dict[str, Entry]
    name: str
    has_checksums: bool


def write(folder: Path, entries: dict[str, Entry]) -> None:
    """Completes a save: the file appears whole or not at all."""
    saved: Any = metadata.Metadata({}, storage_data={}, version="1.0.0")
    saved.storage_meta, saved.checksums = metadata.StorageMeta(folder.name), {}
    for key, (pieces, shape, dtype) in entries.items():
        chunks = []
        for piece in pieces:
            sizes, offsets = map(torch.Size, piece.window or ((), ()))
            chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
            place = metadata.MetadataIndex(key, offsets if piece.window else None)
            saved.storage_data[place] = StorageInfo(piece.file, piece.start, piece.length)
            saved.checksums[piece.file, piece.start] = piece.checksum
        saved.state_dict_metadata[key] = (
            metadata.BytesStorageMetadata()
            if shape is None or dtype is None
            else metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), shape, chunks)
        )
    content = pickle.dumps(saved)
    with (folder / PARTIAL_FILE).open("wb") as file:
        file.write(content + _seal(content))
        file.flush()
        os.fsync(file.fileno())
    (folder / PARTIAL_FILE).replace(folder / FILE)


def read(folder: Path) -> Index:
    """Reads an index without running code from it. A damaged one can raise any Exception."""
    content = (folder / FILE).read_bytes()
    stream = io.BytesIO(content)
    saved = _Unpickler(stream).load()
    checksums, end = getattr(saved, "checksums", {}), stream.tell()
    if content[end:] != (_seal(content[:end]) if checksums else b""):
        raise ValueError(f"{FILE} does not match its checksum")

    def piece(key: str, chunk: Any = None) -> Piece:
        info = saved.storage_data[metadata.MetadataIndex(key, chunk and chunk.offsets)]
        window = chunk and (tuple(chunk.sizes), tuple(chunk.offsets))
        file = Path(info.relative_path).name
        return Piece(window, file, info.offset, info.length, checksums.get((file, info.offset)))

    entries = {
        key: Entry([piece(key, chunk) for chunk in each.chunks], each.size, each.properties.dtype)
        if isinstance(each, metadata.TensorStorageMetadata)
        else Entry([piece(key)])
        for key, each in saved.state_dict_metadata.items()
    }
    name = Path(getattr(saved.storage_meta, "checkpoint_id", None) or "").name
    return Index(entries, name, bool(checksums))


def _seal(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        defined_in = getattr(vars(metadata).get(name), "__module__", None)
        if is_dtype or module == defined_in == metadata.__name__ or (module, name) in _HARMLESS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a checkpoint")
