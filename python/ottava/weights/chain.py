"""Consecutive writes to one packed weight are rounded once.

Each write is packed at once, so no reader is ever behind. But the next write starts from the
unrounded values, which `nn.init.trunc_normal_` needs to survive its erfinv_. Only the weight that
was written last has such values, and only until a packed weight is used in any other way.
"""

import weakref

from torch import Tensor

from ottava.weights.store import Store

# At most one entry. Each forward pass looks here, and a WeakKeyDictionary would be slower to ask.
_unrounded: dict[weakref.ref[Store], Tensor] = {}

end = _unrounded.clear


def extend(store: Store, values: Tensor) -> None:
    end()
    _unrounded[weakref.ref(store, lambda _: end())] = values


def take(store: Store) -> Tensor | None:
    """The values of the last write, if that was to this store."""
    return _unrounded.pop(weakref.ref(store), None)
