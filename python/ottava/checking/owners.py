"""Whose work an operator is doing, told from the memory of its arguments.

Nothing else tells layers apart in compiled code, where one graph may serve many of them. A tag
would be a constant there, which compiles each layer anew, or an input that costs time in every run.
"""

from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ottava._torch.dtensor import local_part
from ottava._torch.modules import own_parameters
from ottava.nn.layer import Float8Layer
from ottava.weights.tensor import Float8Weight

SHARING = " or "  # between the names of layers that share a weight

_NO_DISPATCH: object = Tensor.__torch_dispatch__


class Owner(NamedTuple):
    """One weight of one layer. Layers that share it go by one `name`."""

    name: str
    layer: Float8Layer
    attribute: str

    @property
    def weight(self) -> Tensor | None:
        """The weight, looked up anew since FSDP2 swaps it. None if it is parametrised."""
        own = vars(self.layer).get(self.attribute)
        return local_part(own_parameters(self.layer).get(self.attribute, own))  # type: ignore[arg-type]


class Owners:
    """The FP8 layers of one model. `unattributed_calls` counts calls that no check recognised."""

    def __init__(self, model: nn.Module) -> None:
        self.all = [
            Owner(_before_compiling(name), layer, attribute)
            for name, layer in model.named_modules()
            if isinstance(layer, Float8Layer)
            for attribute in layer.weight_names
        ]
        self.unattributed_calls = 0
        self._by_address: dict[int, Owner] = {}
        self._derived: WeakKeyDictionary[object, Owner] = WeakKeyDictionary()

    def of(self, key: object) -> Owner | None:
        """Finds the owner of a weight, of its parts or of what is linked to it, or of a layer."""
        if isinstance(key, nn.Module):
            return next((self.of(o.weight) or o for o in self.all if o.layer is key), None)
        if owner := self.of_derived(key):
            return owner
        for address in _addresses(key):
            owner = self._by_address.get(address)
            if owner is None or address not in _addresses(owner.weight):
                self._index_weights()
            return self._by_address.get(address)
        return None

    def of_derived(self, derived: object) -> Owner | None:
        key = _identity(derived)
        return None if key is None else self._derived.get(key)

    def link(self, derived: object, owner: Owner | None) -> None:
        """Lets something that an operator made for a layer stand for it, while that lives."""
        if owner is not None and (key := _identity(derived)) is not None:
            self._derived[key] = owner

    def _index_weights(self) -> None:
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
    """The key of a link. A tensor's is its storage, since an address may be zero or reused."""
    if is_real(value):
        return value.untyped_storage()
    return None if isinstance(value, Tensor) else value


def _addresses(weight: Any) -> list[int]:
    if isinstance(weight, Float8Weight):
        parts = [getattr(weight.store, weight.store.parts[0])]
    elif hasattr(weight, "fp8_operand"):  # gathered by FSDP2
        parts = [weight.handle, *weight.source.tensors()] if weight.source else []
    else:
        parts = [weight]
    return [address for part in parts if is_real(part) and (address := part.data_ptr())]
