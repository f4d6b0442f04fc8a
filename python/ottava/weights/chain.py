"""Consecutive writes to one packed weight are rounded once.

Each write is packed at once, so no reader is ever behind. But the next write starts from the
unrounded values, which `nn.init.trunc_normal_` needs to survive its erfinv_. Only the weight that
was written last has such values, and only until a packed weight is used in any other way.
"""

from weakref import WeakKeyDictionary

from torch import Tensor

from ottava.weights.store import Store

_unrounded: WeakKeyDictionary[Store, Tensor] = WeakKeyDictionary()


def extend(store: Store, values: Tensor) -> None:
    _unrounded.clear()
    _unrounded[store] = values


def take(store: Store) -> Tensor | None:
    """The values of the last write, if that was to this store."""
    return _unrounded.pop(store, None)


def end() -> None:
    if _unrounded:  # each forward pass comes here, and clearing nothing takes longer
        _unrounded.clear()
