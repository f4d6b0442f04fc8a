"""Projections of one input, such as q, k and v, cast and gather it once."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from ottava._torch.tensors import version_of, view_base

Result = TypeVar("Result")

_latest = threading.local()


@dataclass
class _Entry:
    source: "weakref.ref[Tensor]"
    key: tuple[object, ...]
    readers: set[int]
    result: list[Any]  # emptied when the source dies


def once_for_all_readers(
    input: Tensor, kind: object, reader: object, make: Callable[[], Result]
) -> Result:
    """make(), or what it gave the previous reader if that one had this very input.

    A reader that comes again starts afresh, since a write through `.data` changes no version.
    """
    if input.is_inference():
        return make()
    source = view_base(input)
    key = kind, version_of(input), input.shape, input.stride(), input.storage_offset()
    entry: _Entry | None = getattr(_latest, "entry", None)
    if not (
        entry and entry.source() is source and entry.key == key and id(reader) not in entry.readers
    ):
        _latest.entry = entry = None  # frees the old result before the new one is made
        result = [make()]
        entry = _Entry(weakref.ref(source, lambda _: result.clear()), key, set(), result)
        _latest.entry = entry
    entry.readers.add(id(reader))
    shared: Result = entry.result[0]
    return shared
