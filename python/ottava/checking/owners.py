"""Whose work an operator is doing, told from the memory of its arguments.

Nothing else tells layers apart in compiled code, where one graph may serve many of them.
"""

from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ottava._dtensor import local_part
from ottava.layer import Float8Layer
from ottava.weights.tensor import Float8Weight

SHARING = " or "  # between the names of layers that share a weight

_NO_DISPATCH: object = Tensor.__torch_dispatch__


class Owner(NamedTuple):
    """One weight of one layer. Layers that share it go by one `name`."""

    name: str
    layer: Float8Layer
    attribute: str

    @property
    def weight(self) -> Any:
        """As it is now, since FSDP2 exchanges it. One that must first be computed is None."""
        own = vars(self.layer).get(self.attribute)
        return local_part(self.layer._parameters.get(self.attribute, own))  # type: ignore[arg-type]


class Owners:
    """The FP8 layers of one model. `strays` counts the calls that no open check could place."""

    def __init__(self, model: nn.Module) -> None:
        self.all = [
            Owner(_before_compiling(name), layer, attribute)
            for name, layer in model.named_modules()
            if isinstance(layer, Float8Layer)
            for attribute in layer.weight_names
        ]
        self.strays = 0
        self._by_address: dict[int, Owner] = {}
        self._heirs: WeakKeyDictionary[object, Owner] = WeakKeyDictionary()

    def of(self, clue: object) -> Owner | None:
        """The owner of a weight, of a part of one, or of an heir; or a layer's first."""
        if isinstance(clue, nn.Module):
            return next((self.of(o.weight) or o for o in self.all if o.layer is clue), None)
        if owner := self.of_heir(clue):
            return owner
        for address in _addresses(clue):
            owner = self._by_address.get(address)
            if owner is None or address not in _addresses(owner.weight):
                self._survey()
            return self._by_address.get(address)
        return None

    def of_heir(self, heir: object) -> Owner | None:
        key = _identity(heir)
        return None if key is None else self._heirs.get(key)

    def bequeath(self, heir: object, owner: Owner | None) -> None:
        """Lets something that an operator made for a layer stand for it, while that lives."""
        if owner is not None and (key := _identity(heir)) is not None:
            self._heirs[key] = owner

    def _survey(self) -> None:
        found = defaultdict(list)
        for owner in self.all:
            for address in _addresses(owner.weight):
                found[address].append(owner)
        self._by_address = {
            address: owners[0]._replace(name=SHARING.join(dict.fromkeys(o.name for o in owners)))
            for address, owners in found.items()
        }


def _before_compiling(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod") or "(root)"


def is_real(tensor: object) -> bool:
    """Whether this has memory of its own, unlike a wrapper or one of the compiler's stand-ins."""
    return isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is _NO_DISPATCH


def _identity(value: Any) -> object:
    """Unlike an address, a storage is there for an empty tensor too, and is never reissued."""
    if is_real(value):
        return value.untyped_storage()
    return None if isinstance(value, Tensor) else value


def _addresses(weight: Any) -> list[int]:
    if isinstance(weight, Float8Weight):
        parts = [getattr(weight.store, weight.store.parts[0])]
    elif hasattr(weight, "fp8_operand"):  # gathered by FSDP2
        parts = [weight.handle, *weight.source._forms.values()] if weight.source else []
    else:
        parts = [weight]
    return [address for part in parts if is_real(part) and (address := part.data_ptr())]
