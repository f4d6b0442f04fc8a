"""Float8Weight: a tensor whose values live in a store, which sees every write to them."""

import copy
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

from ottava import _hooks
from ottava._torch.dispatch import Arguments, Keywords, OpOverload
from ottava._torch.optimizers import allow_foreach
from ottava._torch.subclass import Geometry
from ottava.weights import dispatch
from ottava.weights.cached import Cached
from ottava.weights.dither import Dither, is_coarse
from ottava.weights.packed import Packed, expose
from ottava.weights.store import Store, WeightSpec
from ottava.weights.view import WeightView, no_raw_memory

STORES: dict[str, type[Store]] = {store.mode: store for store in (Cached, Packed)}

_STORED_VERSION = 2
_PART = "fp8_"  # a store's part NAME is the weight's attribute fp8_NAME


class Float8Weight(WeightView):
    """A cached or packed weight, or a view of one. To its readers it is an ordinary tensor."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        return dispatch.run(func, args, kwargs or {})

    def holding(
        self, values: Tensor, dtype: torch.dtype | None = None, dither: Dither | None = None
    ) -> "Float8Weight":
        """A weight in this one's mode with other values, whose memory it may share."""
        spec = self.store.spec
        if isinstance(values, Float8Weight) and type(values.store) is type(self.store):
            other = values.store.spec
            if (other.recipe, other.transposed) == (spec.recipe, spec.transposed):
                return Float8Weight(values.store, dtype or values.dtype, values.geometry)
        dither = dither or spec.dither
        held = wrap(values, self.store.mode, spec.recipe, spec.transposed, dither, dtype)
        if self.is_one_byte and isinstance(store := held.store, Packed):
            if store.needs_remainder():
                held.review_dither()
            else:
                store.drop_remainder()
        return held

    def review_dither(self) -> None:
        """Widens the dither if the values need it. A one-byte weight lies on codes under any."""
        if not (self.store.spec.dither.wide or self.is_one_byte) and is_coarse(self.exact()):
            self.store.set_width(True)

    @property
    def data(self) -> Tensor:
        data: Tensor = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return data

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"a weight's data must be a tensor, not {type(values).__name__}")
        self.take_over(self.holding(values))

    def take_over(self, other: "Float8Weight") -> None:
        """Becomes an alias of `other`, as an assignment to `data` makes an ordinary tensor."""
        self.take_geometry_of(other)
        self.store, self.is_whole = other.store, other.is_whole

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, marked read-only because a write to it would not reach the weight."""
        array = self.read().clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> NoReturn:
        raise no_raw_memory(self)

    def share_memory_(self) -> NoReturn:
        raise no_raw_memory(self)

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise no_raw_memory(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Float8Weight({self.store.mode}, {self.read()}, requires_grad={self.requires_grad})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_PART) and name.removeprefix(_PART) in self.store.parts:
            if isinstance(self.store, Packed):  # compiled code takes its inputs here
                expose([self.store])
            return getattr(self.store, name.removeprefix(_PART))
        raise AttributeError(f"'Float8Weight' object has no attribute {name!r}")

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        store = self.store
        offset = None if self.is_whole else self.storage_offset()
        context = type(store), store.spec, self.dtype, offset
        return [_PART + name for name in store.parts], context

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, sizes: Sequence[int], strides: Sequence[int]
    ) -> "Float8Weight":
        kind, spec, dtype, offset = context
        store = kind(spec, *(parts[_PART + name] for name in kind.parts))
        view = Geometry(sizes, strides, offset or 0)
        return Float8Weight(store, dtype, view, torch.is_inference_mode_enabled())

    def fsdp_pre_all_gather(
        self,
        mesh: object,
        outer_size: object,
        outer_stride: object,
        module: object,
        mp_policy: object,
    ) -> object:
        return _hooks.call("pre_all_gather", self, mesh, outer_size, module, mp_policy)

    def fsdp_post_all_gather(
        self, outputs: object, metadata: object, param_dtype: object, *, out: Tensor | None = None
    ) -> object:
        return _hooks.call("post_all_gather", outputs, metadata, param_dtype, out)

    def attributes(self) -> dict[str, object]:
        """What other code has set on this tensor, its being a Parameter included."""
        return {key: value for key, value in vars(self).items() if key not in _OWN_ATTRIBUTES}

    def __copy__(self) -> Tensor:
        other = self.data.requires_grad_(self.requires_grad)
        vars(other).update(self.attributes())
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.store) not in memo:
            memo[id(self.store)] = self.store.copied(Tensor.clone)
        other = memo[id(self)] = Float8Weight(memo[id(self.store)], self.dtype, self.geometry)
        vars(other).update(copy.deepcopy(self.attributes(), memo))
        other.requires_grad = self.requires_grad
        return other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if isinstance(self.store, Packed) and get_spawning_popen() is not None:
            raise RuntimeError(
                "a new process would share this weight's memory, which a packed weight cannot do: "
                "pass the model unconverted, and convert it in that process"
            )
        if not isinstance(self, torch.nn.Parameter):
            return self.export().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        spec = self.store.spec
        how = self.store.mode, spec.recipe, spec.transposed, self.is_one_byte, *spec.dither
        values = self.export()
        state = values, self.dtype, how, self.requires_grad, self.attributes()
        return _unpickle, (_STORED_VERSION, *state)


_OWN_ATTRIBUTES = ("store", "is_whole", "host")


def wrap(
    values: Tensor,
    mode: str,
    recipe: str,
    transposed: bool,
    dither: Dither,
    dtype: torch.dtype | None = None,
) -> Float8Weight:
    """A weight with these values, which a cached one goes on sharing with their other holders."""
    dtype = dtype or values.dtype
    if not isinstance(values, Float8Weight):
        ordinary = values.data
    elif mode == Cached.mode and values.store.mode != mode:
        ordinary = values.read(dtype)
    else:
        ordinary = values.export()
    store = STORES[mode].holding(ordinary, WeightSpec.of(values, recipe, transposed, dither))
    if isinstance(store, Cached):
        store.lend()
    allow_foreach(Float8Weight)
    return Float8Weight(store, dtype)


def _unpickle(version: int, *state: Any) -> Float8Weight:
    """Pickles name this function, so it must stay where it is."""
    if version > _STORED_VERSION:
        raise ValueError(f"a weight stored in version {version} needs a newer ottava")
    values, dtype, (mode, recipe, transposed, one_byte, *dither), requires_grad, attributes = state
    weight = wrap(values, mode, recipe, transposed, Dither(*dither), dtype)
    if one_byte and isinstance(weight.store, Packed):
        weight.store.drop_remainder()
    weight.requires_grad = requires_grad
    vars(weight).update(attributes)
    return weight


torch.serialization.add_safe_globals([_unpickle])
