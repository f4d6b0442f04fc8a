"""A gradient held as fp16 times an fp32 scale, which reads and writes as an ordinary tensor."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.compiler import never_compiled
from ottava._torch.dispatch import (
    UNSCALE,
    Arguments,
    Keywords,
    OpOverload,
    aten,
    awaited,
    foreach,
    is_composite,
    tree_map_only,
    written_tensors,
)
from ottava._torch.subclass import Geometry, WrapperTensor
from ottava._torch.tensors import unscale_


class ScaledGradient(WrapperTensor):
    """What `.grad` is under `grads="fp16"`. Its value is `payload * scale`.

    It has the parameter's dtype, as DDP and GradScaler demand. Sums, rescaling and the norm work
    on the fp16 data. Any other operation sees decoded values, and what it writes is encoded again.
    A view shares `whole`, the contiguous tensor of which `payload` is a view, and `scale`.
    """

    payload: Tensor
    scale: Tensor
    whole: Tensor

    @staticmethod
    def __new__(
        cls: type["ScaledGradient"],
        payload: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        whole: Tensor | None = None,
    ) -> "ScaledGradient":
        self = cls.blank(Geometry.of(payload), dtype, payload.device)
        self.payload, self.scale = payload, scale
        self.whole = payload if whole is None else whole
        return self

    @classmethod
    def encode(cls, gradient: Tensor) -> "ScaledGradient":
        payload = gradient.new_empty(gradient.shape, dtype=torch.float16)
        scale = gradient.new_empty((), dtype=torch.float32)
        ops.accumulate_gradient(payload, scale, gradient.detach(), 1.0, True)
        return cls(payload, scale, gradient.dtype)

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor with this value."""
        return self.payload.float().mul_(self.scale).to(dtype or self.dtype)

    def covers_whole(self) -> bool:
        payload = self.payload
        return payload is self.whole or (
            payload.numel() == self.whole.numel() and payload.is_contiguous()
        )

    def assign(self, source: Tensor) -> None:
        """Encodes an ordinary tensor of this shape, in place."""
        if not self.covers_whole():
            whole = self.whole.float().mul_(self.scale)
            offset = self.payload.storage_offset() - self.whole.storage_offset()
            whole.as_strided(self.shape, self.stride(), offset).copy_(source)
            source = whole
        ops.accumulate_gradient(self.whole, self.scale, source, 1.0, True)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _SHORTCUTS:
            result = _SHORTCUTS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.inplace_view in func.tags or func is aten.view.dtype:
            raise RuntimeError(f"{func} cannot work on a scaled fp16 gradient: clone() it first")
        if not func.is_view:
            return _run_decoded(func, args, kwargs)
        if is_composite(func):  # `to` and `reshape`, under inference_mode, may well copy
            return func.decompose(*args, **kwargs)
        base, *others = args
        views = func(base.payload, *tree_map_only(cls, cls.decode, others), **kwargs)
        with torch.inference_mode(base.is_inference()):
            return tree_map_only(
                Tensor, lambda view: cls(view, base.scale, base.dtype, base.whole), views
            )

    # These reach for the memory of a tensor without passing the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        # Module.to() comes here, with another dtype or device.
        if not isinstance(source, ScaledGradient):
            held = self.encode(source if source.dtype in FLOAT_DTYPES else source.float())
            source = ScaledGradient(held.payload, held.scale, source.dtype)
        self.take_geometry_of(source)
        self.payload, self.scale, self.whole = source.payload, source.scale, source.whole

    def tolist(self) -> Any:
        return self.decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.decode()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.decode(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScaledGradient({self.decode()})"


def _run_decoded(func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
    decoded: dict[int, Tensor] = {}

    def decode_once(gradient: ScaledGradient) -> Tensor:
        if id(gradient) not in decoded:
            decoded[id(gradient)] = gradient.decode()
        return decoded[id(gradient)]

    plain_args, plain_kwargs = tree_map_only(ScaledGradient, decode_once, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func.namespace == "c10d":
        result = awaited(result)
    originals = {}
    for gradient in written_tensors(func, args, kwargs):
        if isinstance(gradient, ScaledGradient):
            gradient.assign(decoded[id(gradient)])
            originals[id(decoded[id(gradient)])] = gradient
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


# A shortcut returns NotImplemented for arguments that need the general path.


def _is_whole(gradient: object) -> bool:
    return isinstance(gradient, ScaledGradient) and gradient.covers_whole()


def _is_addend(gradient: Tensor, other: object) -> bool:
    return (
        _is_whole(gradient)
        and type(other) is Tensor
        and other.dtype in FLOAT_DTYPES
        and (other.shape, other.device, other.layout)
        == (gradient.shape, gradient.device, torch.strided)
    )


def _add(gradient: ScaledGradient, other: Any, *, alpha: float = 1.0) -> object:
    if isinstance(other, ScaledGradient):
        other = other.decode(torch.float32)
    if not _is_addend(gradient, other):
        return NotImplemented
    ops.accumulate_gradient(gradient.whole, gradient.scale, other, alpha, False)
    return gradient


def _copy(gradient: ScaledGradient, source: Any, non_blocking: bool = False) -> object:
    if not _is_addend(gradient, source):
        return NotImplemented
    gradient.assign(source)
    return gradient


def _zero(gradient: ScaledGradient) -> object:
    if not _is_whole(gradient):
        return NotImplemented
    gradient.payload.zero_()
    gradient.scale.fill_(1.0)
    return gradient


def _rescale(operation: Callable[[Tensor, Tensor | float], Tensor]) -> Callable[..., object]:
    def shortcut(gradient: ScaledGradient, factor: Tensor | float) -> object:
        if not _is_whole(gradient) or (isinstance(factor, Tensor) and factor.dim() > 0):
            return NotImplemented
        operation(gradient.scale, factor)
        return gradient

    return shortcut


def _squared_norm(gradients: list[ScaledGradient]) -> Tensor:
    total = gradients[0].scale.new_zeros((), dtype=torch.float64)
    payloads, scales = [each.payload for each in gradients], [each.scale for each in gradients]
    ops.add_squared_norm(total, payloads, scales, 1.0)
    return total


def _norm(
    gradient: ScaledGradient,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> object:
    if ord != 2 or dim is not None or keepdim:
        return NotImplemented
    return _squared_norm([gradient]).sqrt_().to(dtype or gradient.dtype)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> object:
    scaled = [each for each in gradients if isinstance(each, ScaledGradient)]
    plain = [each for each in gradients if not isinstance(each, ScaledGradient)]
    if not scaled:
        return NotImplemented
    if plain:
        unscale_(plain, found_inf, inverse_scale)
    found_inf.masked_fill_(~_squared_norm(scaled).isfinite(), 1.0)
    for gradient in scaled:
        gradient.mul_(inverse_scale.reshape(()))
    return None


def _one_by_one(operation: Callable[..., object], in_place: bool = True) -> Callable[..., object]:
    def shortcut(gradients: list[Tensor], *args: object, **kwargs: object) -> object:
        results = [operation(gradient, *args, **kwargs) for gradient in gradients]
        return None if in_place else results

    return shortcut


def _foreach_norm(gradient: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> object:
    return torch.linalg.vector_norm(gradient, ord, dtype=dtype)


_SHORTCUTS: dict[OpOverload, Callable[..., object]] = {
    aten.add_.Tensor: _add,
    aten.copy_.default: _copy,
    aten.zero_.default: _zero,
    aten.mul_.Tensor: _rescale(Tensor.mul_),
    aten.div_.Tensor: _rescale(Tensor.div_),
    aten.linalg_vector_norm.default: _norm,
    UNSCALE: _unscale,
    foreach("zero_").default: _one_by_one(Tensor.zero_),
    foreach("mul_").Tensor: _one_by_one(Tensor.mul_),
    foreach("mul_").Scalar: _one_by_one(Tensor.mul_),
    foreach("div_").Tensor: _one_by_one(Tensor.div_),
    foreach("div_").Scalar: _one_by_one(Tensor.div_),
    foreach("norm").Scalar: _one_by_one(_foreach_norm, in_place=False),
}
