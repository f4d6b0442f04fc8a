"""A folder that holds one torch.distributed.checkpoint, and keeps it through a kill.

Each save goes into the next numbered subfolder, and counts from when its metadata is in place. The
others are removed afterwards. Reading runs no code from the files.
"""

import io
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import metadata, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from ottava._dtensor import local_part
from ottava.distributed.states import placed_like

VERSION = 1

_GENERATION = re.compile(r"save-(\d+)")
_METADATA = ".metadata"
_HARMLESS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def write(root: Path, flat: dict[str, Any], extra: Mapping[str, Any]) -> None:
    """Every rank gives its entries. They are stored under their keys, whatever the mesh."""
    header = {"version": VERSION, "extra": tuple(extra.items())}
    _check_readable([*header.values(), *(v for v in flat.values() if not isinstance(v, Tensor))])
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    root.mkdir(parents=True, exist_ok=True)
    older = _generations(root)
    folder = root / f"save-{_from_first_rank(max(older, default=0) + 1)}"
    with _alone_on_purpose():
        state_dict_saver.save(flat | header if is_first else flat, checkpoint_id=folder)
    if is_first:
        for each in older.values():
            shutil.rmtree(each)
    if dist.is_initialized():
        dist.barrier()  # so that no rank goes on to look at a folder that is being removed


def _check_readable(objects: list[Any]) -> None:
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


def _from_first_rank(number: int) -> int:
    shared = [number]
    if dist.is_initialized():
        dist.broadcast_object_list(shared)
    return shared[0]


@contextmanager
def _alone_on_purpose() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _generations(root: Path) -> dict[int, Path]:
    matches = ((_GENERATION.fullmatch(entry.name), entry) for entry in root.iterdir())
    return {int(match[1]): entry for match, entry in matches if match and entry.is_dir()}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        defined_in = getattr(vars(metadata).get(name), "__module__", None)
        if is_dtype or module == defined_in == metadata.__name__ or (module, name) in _HARMLESS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a checkpoint")


class _Planner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        loaded = torch.load(value, map_location="cpu", weights_only=True)
        self.state_dict[read_item.dest_index.fqn] = loaded


class Reader:
    """Each rank reads the latest complete save for itself, so a refusal leaves none waiting.

    Attributes:
        stored: what is known of each entry.
        extra: what `write` was given.
    """

    def __init__(self, root: Path) -> None:
        generations = _generations(root) if root.is_dir() else {}
        complete = [n for n, folder in generations.items() if (folder / _METADATA).is_file()]
        if not complete:
            raise FileNotFoundError(f"{root} holds no complete checkpoint")
        self._folder = generations[max(complete)]
        try:
            with (self._folder / _METADATA).open("rb") as file:
                self.stored = _MetadataUnpickler(file).load().state_dict_metadata
        except (pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise self._refusal("is damaged") from error
        header = self.read({"version": None, "extra": None})
        if header["version"] > VERSION:
            raise self._refusal(f"has version {header['version']}, and needs a newer ottava")
        self.extra = dict(header["extra"])

    def check(self, flat: Mapping[str, Any]) -> None:
        for key, value in flat.items():
            if key not in self.stored:
                raise self._refusal(f"has no {key}")
            stored = self.stored[key]
            if isinstance(stored, metadata.TensorStorageMetadata) and stored.size != value.shape:
                raise self._refusal(
                    f"has {key} of shape {tuple(stored.size)}, not {tuple(value.shape)}"
                )

    def blank(self, key: str, parameter: Tensor) -> Any:
        """Somewhere on the host to read a parameter, or an entry of its state."""
        stored = self.stored[key]
        if not isinstance(stored, metadata.TensorStorageMetadata):
            return None
        dtype = stored.properties.dtype
        if stored.size != parameter.shape or not stored.size:
            return torch.empty(stored.size, dtype=dtype, device="cpu")
        shape = local_part(parameter).shape
        return placed_like(parameter, torch.empty(shape, dtype=dtype, device="cpu"))

    def read(self, blanks: dict[str, Any]) -> dict[str, Any]:
        self.check(blanks)
        planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with _alone_on_purpose():
                state_dict_loader.load(
                    blanks, checkpoint_id=self._folder, planner=planner, no_dist=True
                )
        except CheckpointException as error:
            raise self._refusal("is damaged") from error
        return dict(planner.state_dict)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"the checkpoint in {self._folder} {reason}")
