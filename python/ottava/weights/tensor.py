"""Float8Weight: a tensor whose values live in a store, which sees every write."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types

from ottava._aliasing import guard_data_assignment
from ottava.weights import dispatch
from ottava.weights.cached import Cached
from ottava.weights.dither import Dither, is_coarse
from ottava.weights.packed import Packed, expose
from ottava.weights.pretrained import guard_save_pretrained
from ottava.weights.store import Layout, Operand, Store, weight_cast

STORES: dict[str, type[Store]] = {store.mode: store for store in (Cached, Packed)}

_STORED_VERSION = 2
_PART = "fp8_"  # a store's part NAME is the weight's attribute fp8_NAME

Geometry = tuple[Sequence[int], Sequence[int], int]  # sizes, strides, storage offset


class Float8Weight(Tensor):
    """A cached or packed weight, or a view of one. To its readers it is an ordinary tensor."""

    store: Store
    is_whole: bool  # whether it is the store's tensor itself, and no other view of it
    lacks_memory = True
    keeps_mode = True  # whether a copy on another device is held likewise

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, store: Store, dtype: torch.dtype, view: Geometry | None = None, inference: bool = False
    ) -> "Float8Weight":
        guard_data_assignment()
        sizes, strides, offset = view or (store.layout.shape, None, None)
        with torch.inference_mode(inference):
            self: Float8Weight = Tensor._make_wrapper_subclass(
                cls, sizes, strides, offset, dtype=dtype, device=store.device
            )
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.store = store
        self.is_whole = view is None or (self.shape == store.layout.shape and self.is_contiguous())
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch.run(Float8Weight, func, args, kwargs or {})

    @property
    def geometry(self) -> Geometry:
        return self.shape, self.stride(), int(self.storage_offset())

    def within(self, values: Tensor) -> Tensor:
        """This view's part of its store's values."""
        if self.is_whole:
            return values
        offset = values.storage_offset() + self.storage_offset()
        return values.as_strided(self.shape, self.stride(), offset)

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor, which must be neither changed nor kept.

        Only the part of a packed weight that this view spans is unpacked, and to `dtype` if given.
        """
        if not isinstance(self.store, Packed):
            values = self.within(self.store.exact())
            return values if dtype or values.dtype == self.dtype else values.to(self.dtype)
        first = int(self.storage_offset())
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        span = range(first, first + last + 1) if self.numel() else range(0)
        return self.store.unpack(dtype or self.dtype, span).as_strided(self.shape, self.stride())

    def exact(self) -> Tensor:
        """The same with every bit, which for a packed weight takes fp32."""
        return self.read(torch.float32)

    def export(self) -> Tensor:
        """An ordinary tensor with every bit: a cached weight's memory, or a packed one's copy."""
        return self.within(self.store.export())

    def fp8_operand(self, recipe: str, transposed: bool) -> Operand | None:
        """The FP8 form of this matrix or its transpose, if the store has it for this recipe."""
        layout = self.store.layout
        if layout.cast != weight_cast(recipe):
            return None
        if self.is_whole:
            return self.store.operand(transposed)
        if self.ndim == 2 and self.shape[::-1] == layout.shape and self.stride() == (1, len(self)):
            return self.store.operand(not transposed)
        return None

    def holding(
        self, values: Tensor, dtype: torch.dtype | None = None, dither: Dither | None = None
    ) -> "Float8Weight":
        """A weight in this one's mode with other values, whose memory it may share."""
        layout = self.store.layout
        if isinstance(values, Float8Weight) and type(values.store) is type(self.store):
            other = values.store.layout
            if (other.recipe, other.transposed) == (layout.recipe, layout.transposed):
                return Float8Weight(values.store, dtype or values.dtype, values.geometry)
        held = wrap(
            values,
            self.store.mode,
            layout.recipe,
            layout.transposed,
            dither or layout.dither,
            dtype,
        )
        if self.is_one_byte and isinstance(store := held.store, Packed):
            if store.needs_remainder():
                held.review_dither()
            else:
                store.drop_remainder()
        return held

    @property
    def is_one_byte(self) -> bool:
        return isinstance(self.store, Packed) and not self.store.has_remainder

    def review_dither(self) -> None:
        """Widens the dither if the values need it. Those of one byte are codes under any."""
        if not (self.store.layout.dither.wide or self.is_one_byte) and is_coarse(self.exact()):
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
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.store, self.is_whole = other.store, other.is_whole

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, marked read-only because a write to it would not reach the weight."""
        array = self.read().clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> NoReturn:
        raise dispatch.no_raw_memory(self)

    def share_memory_(self) -> NoReturn:
        raise dispatch.no_raw_memory(self)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise dispatch.no_raw_memory(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Float8Weight({self.store.mode}, {self.read()}, requires_grad={self.requires_grad})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_PART) and name.removeprefix(_PART) in self.store.parts:
            if isinstance(self.store, Packed):  # compiled code takes its inputs here
                expose([self.store])
            return getattr(self.store, name.removeprefix(_PART))
        raise AttributeError(f"'Float8Weight' object has no attribute {name!r}")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        store = self.store
        offset = None if self.is_whole else self.storage_offset()
        return [_PART + name for name in store.parts], (
            type(store),
            store.layout,
            self.dtype,
            offset,
        )

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, sizes: Sequence[int], strides: Sequence[int]
    ) -> "Float8Weight":
        kind, layout, dtype, offset = context
        store = kind(layout, *(parts[_PART + name] for name in kind.parts))
        view = sizes, strides, offset or 0
        return Float8Weight(store, dtype, view, torch.is_inference_mode_enabled())

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, mp_policy: Any
    ) -> Any:
        from ottava.distributed import fsdp

        return fsdp.pre_all_gather(self, mesh, outer_size, module, mp_policy)

    def fsdp_post_all_gather(
        self, outputs: Any, metadata: Any, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> Any:
        from ottava.distributed import fsdp

        return fsdp.post_all_gather(outputs, metadata, param_dtype, out)

    def attributes(self) -> dict[str, Any]:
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

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, torch.nn.Parameter):
            return self.export().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        layout = self.store.layout
        how = self.store.mode, layout.recipe, layout.transposed, self.is_one_byte, *layout.dither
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
    store = STORES[mode].holding(ordinary, Layout.of(values, recipe, transposed, dither))
    if isinstance(store, Cached):
        store.lend()
    else:
        guard_save_pretrained()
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
_foreach_supported_types.append(Float8Weight)
