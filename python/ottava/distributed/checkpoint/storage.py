"""Writing and reading the entries of a checkpoint, a piece at a time.

Each rank appends its pieces to a file of its own, in torch.distributed.checkpoint's layout. That
package's writer would keep every tensor alive until the last is written.
"""

import io
import math
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._torch import archives
from ottava._torch.dispatch import tree_leaves, tree_map_only
from ottava._torch.dtensor import local_part, window
from ottava.distributed.checkpoint import generations, index
from ottava.distributed.checkpoint.index import Entry, Piece, Window
from ottava.weights import mode_of

VERSION = 2

_PIECE_ELEMENTS = 2**20

Result = TypeVar("Result")


def on_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Each rank's result. If the work fails on any rank it raises on all, so that none waits."""
    if not dist.is_initialized():
        return [work()]
    result = failure = report = None
    try:
        result = work()
    except Exception as error:
        failure = error
        # The original may not survive pickling.
        kind = next((k for k in (OSError, TypeError, ValueError) if isinstance(error, k)), None)
        report = (kind or RuntimeError)(f"on rank {dist.get_rank()}: {error}")
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, report))
    for rank, (_, reported) in enumerate(outcomes):
        if reported:
            raise failure if failure and rank == dist.get_rank() else reported
    return [result for result, _ in outcomes]


def write(root: Path, flat: dict[str, object], extra: Mapping[str, object]) -> None:
    """Saves the entries of all ranks. Each is stored once, under its key, whatever the mesh."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    if rank == 0:
        flat = flat | {"version": VERSION, "extra": tuple(extra.items())}
    own = _share_out(on_every_rank(lambda: _offer(flat)))[rank]
    folder = root / on_every_rank(lambda: generations.begin(root).name if rank == 0 else "")[0]
    try:
        file = folder / generations.data_file(rank)
        written = on_every_rank(lambda: _write_file(file, {key: flat[key] for key in own}))
        on_every_rank(lambda: index.write(folder, _merged(written)) if rank == 0 else None)
    except BaseException as error:
        if rank == 0 and not (folder / index.FILE).exists():
            with suppress(OSError):
                generations.remove(folder)
        if isinstance(error, OSError):  # all ranks have it, and may go on to look at the folder
            on_every_rank(lambda: None)
        raise
    on_every_rank(lambda: generations.remove_older(folder) if rank == 0 else None)


def _offer(flat: dict[str, object]) -> dict[tuple[str, Window | None], int]:
    """The number of elements in each part that this rank could write."""
    others = [value for value in flat.values() if not isinstance(value, Tensor)]
    _check_readable(tree_map_only(Tensor, lambda _: None, others))
    return {
        (key, window(value) if isinstance(value, Tensor) else None): sum(
            local_part(leaf).numel() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)
        )
        for key, value in flat.items()
    }


def _check_readable(objects: list[object]) -> None:
    stored = io.BytesIO()
    torch.save(objects, stored)
    stored.seek(0)
    try:
        torch.load(stored, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "a checkpoint holds only what torch.load(weights_only=True) reads; "
            "see torch.serialization.add_safe_globals"
        ) from error


def _share_out(offers: list[dict[tuple[str, Window | None], int]]) -> list[list[str]]:
    """The keys that each rank writes. What several ranks hold goes to the least busy of them."""
    holders: dict[tuple[str, Window | None], list[int]] = {}
    for rank, offer in enumerate(offers):
        for part in offer:
            holders.setdefault(part, []).append(rank)
    loads = [0] * len(offers)
    keys: list[list[str]] = [[] for _ in offers]
    for part, ranks in holders.items():
        rank = min(ranks, key=loads.__getitem__)
        loads[rank] += offers[rank][part]
        keys[rank].append(part[0])
    return keys


def _write_file(path: Path, flat: dict[str, object]) -> dict[str, Entry]:
    def append(value: object, place: Window | None = None) -> Piece:
        start = file.tell()
        checksum = archives.dump(value, file)
        return Piece(place, path.name, start, file.tell() - start, checksum)

    def entry(value: object) -> Entry:
        if not isinstance(value, Tensor):
            return Entry([append(value)])
        local = local_part(value).detach()
        if mode_of(local) != "plain":
            local = local.export()  # type: ignore[attr-defined]
        pieces = [append(*each) for each in _split(local, window(value)[1])]
        return Entry(pieces, value.shape, local.dtype)

    try:
        with path.open("wb") as file:
            entries = {key: entry(value) for key, value in flat.items()}
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return entries


def _split(local: Tensor, offsets: tuple[int, ...]) -> Iterator[tuple[Tensor, Window]]:
    """Runs of rows, copied to the host, since torch.save would write a view's whole storage."""
    if local.ndim == 0:
        yield local.to("cpu", copy=True), ((), ())
    elif local.numel():
        height = max(1, _PIECE_ELEMENTS // local[0].numel())
        for row in range(0, len(local), height):
            rows = local[row : row + height].to("cpu", copy=True)
            yield rows, (tuple(rows.shape), (offsets[0] + row, *offsets[1:]))


def _merged(written: list[dict[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for each in written:
        for key, entry in each.items():
            entries.setdefault(key, entry._replace(pieces=[])).pieces.extend(entry.pieces)
    return entries


def overlap(a: Window, b: Window) -> tuple[slice, ...]:
    """What two windows have in common, as an index into the first."""
    return tuple(
        slice(min(max(start - at, 0), size), min(max(start + length - at, 0), size))
        for size, at, length, start in zip(*a, *b, strict=True)
    )


def _shared_elements(a: Window, b: Window) -> int:
    return math.prod(part.stop - part.start for part in overlap(a, b))


class Reader:
    """Each rank reads the latest complete save for itself, so a refusal leaves none waiting.

    `entries` is its index, and `extra` what `write` was given.
    """

    def __init__(self, root: Path) -> None:
        for self._folder in generations.numbered(root) if root.is_dir() else ():
            if (self._folder / index.FILE).is_file():
                with self._reading():
                    found = index.read(self._folder)
                if generations.is_ottavas(found):
                    break
        else:
            raise FileNotFoundError(f"{root} holds no complete checkpoint")
        self.entries = found.entries
        if (version := self.read("version")) > VERSION:
            raise self.refusal(f"has version {version}, and needs a newer ottava")
        self.extra = dict(self.read("extra"))

    def check_shape(self, key: str, like: Tensor) -> None:
        shape = self._entry(key).shape
        if shape is not None and shape != like.shape:
            raise self.refusal(f"has {key} of shape {tuple(shape)}, not {tuple(like.shape)}")

    def verify(self, key: str, like: object = None) -> None:
        """Raises if `read` would, but holds no more than a piece."""
        for piece in self._pieces(key, self._window(key, like)):
            self._load(piece)

    def read(self, key: str, like: object = None) -> Any:
        """Reads an entry to the host: this rank's part if it has the shape of `like`, else all."""
        wanted = self._window(key, like)
        pieces = self._pieces(key, wanted)
        if wanted is None:
            return self._load(pieces[0])
        values = torch.empty(wanted[0], dtype=self.entries[key].dtype, device="cpu")
        for piece in pieces:
            held: Any = piece.window
            values[overlap(wanted, held)] = self._load(piece)[overlap(held, wanted)]
        return values

    def covering(self, key: str, windows: Iterable[Window], wanted: Window) -> list[Window]:
        """The stored windows that make up the wanted one."""
        shares = {each: _shared_elements(each, wanted) for each in windows}
        if sum(shares.values()) != math.prod(wanted[0]):
            raise self.refusal(f"has only a part of {key}")
        return [each for each, count in shares.items() if count]

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"the checkpoint in {self._folder} {reason}")

    def _entry(self, key: str) -> Entry:
        if key not in self.entries:
            raise self.refusal(f"has no {key}")
        return self.entries[key]

    def _window(self, key: str, like: object) -> Window | None:
        shape = self._entry(key).shape
        if shape is None:
            return None
        if isinstance(like, Tensor) and like.shape == shape:
            return window(like)
        return tuple(shape), (0,) * len(shape)

    def _pieces(self, key: str, wanted: Window | None) -> list[Piece]:
        pieces = self.entries[key].pieces
        if wanted is None:
            return pieces
        by_window = {piece.window: piece for piece in pieces if piece.window}
        return [by_window[each] for each in self.covering(key, by_window, wanted)]

    def _load(self, piece: Piece) -> Any:
        with self._reading(), (self._folder / piece.file).open("rb") as file:
            file.seek(piece.start)
            content = file.read(piece.length)
            archive = io.BytesIO(content)
            if piece.checksum is None:
                archives.verify(archive)
            elif zlib.crc32(content) != piece.checksum:
                raise ValueError(f"{piece.file} does not match its checksum")
            return torch.load(archive, map_location="cpu", weights_only=True)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except Exception as error:  # pickle and zipfile raise many kinds
            raise self.refusal("is damaged") from error
