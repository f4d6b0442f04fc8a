"""The base of tensor subclasses whose values live in other tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

_aten = torch.library.Library("aten", "IMPL")


class Geometry(NamedTuple):
    """Where a view lies in its memory. Without strides it is contiguous."""

    sizes: Sequence[int]
    strides: Sequence[int] | None = None
    offset: int | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


class WrapperTensor(Tensor):
    """A tensor with a shape and no memory. Every operator on it goes to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def blank(cls, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Self:
        """Makes an instance for `__new__`. It is an inference tensor if inference mode is on."""
        _guard_data_assignment()
        self: Self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    def mark_as_view_of(self, base: Tensor) -> None:
        """Makes torch's own checks see the two as aliases."""
        torch._functionalize_unsafe_set(self, base)

    def take_geometry_of(self, other: Self) -> None:
        """torch's part of `self.data = other`, for a subclass that overrides `data`."""
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]


class InterceptingTensor(Tensor):
    """An ordinary tensor whose subclass sees each torch function that is called on it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls.intercept(func, args, kwargs or {})

    @staticmethod
    def intercept(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def intercepts_operators(kind: type) -> bool:
    """Whether a subclass of Tensor gives operators a meaning of its own."""
    own = (vars(base) for base in kind.__mro__ if base not in nn.Parameter.__mro__)
    disabled = None, torch._C._disabled_torch_function_impl
    return any(
        "__torch_dispatch__" in members or members.get("__torch_function__") not in disabled
        for members in own
    )


@cache
def _guard_data_assignment() -> None:
    """Refuses `tensor.data = wrapper`, which would leave an ordinary tensor without memory."""
    # Only tensor subclasses have this key, and it comes before the one that would say yes.
    _aten.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


def _can_take_data(tensor: Tensor, data: Tensor) -> object:
    if isinstance(data, WrapperTensor) and type(tensor) is not type(data):
        raise RuntimeError(
            f"incompatible tensor type: a {type(data).__name__} has no memory for another tensor "
            "to share; assign its values to .data, as `x + 0` gives them, or use copy_()"
        )
    with torch._C.DisableTorchFunction():  # other subclasses see no call that they would not have
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)
