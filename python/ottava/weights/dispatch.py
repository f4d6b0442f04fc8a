"""What each of PyTorch's operators does with a Float8Weight."""

from typing import Any

import torch
from torch import Tensor, nn

from ottava._ops import ops
from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.dispatch import (
    PIN_MEMORY,
    TO_COPY,
    UNMARKED_VIEWS,
    Arguments,
    Keywords,
    OpOverload,
    aten,
    foreach,
    is_composite,
    tree_leaves,
    tree_map_only,
    written_tensors,
)
from ottava._torch.subclass import Geometry
from ottava._torch.tensors import view_base
from ottava.weights.cached import Cached
from ottava.weights.packed import Packed, Unpacked
from ottava.weights.stepping import can_step, step
from ottava.weights.store import is_traced
from ottava.weights.view import WeightView, no_raw_memory
from ottava.weights.writes import write

_SAME_VIEW = {aten.detach.default, aten.alias.default}
_CONVERSIONS = {TO_COPY, aten.copy_, foreach("copy_")}
_SHARDING = {aten.new_zeros, TO_COPY, PIN_MEMORY, aten.constant_pad_nd}


def run(func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
    """Float8Weight.__torch_dispatch__."""
    if func is ops.weight_operand:
        weight = args[0]
        parts = weight.fp8_operand(*args[1:]) or (weight.read(),)
        return [part for part in parts if part is not None]
    if func is ops.adamw_update and can_step(args[0]):
        step(*args)
        return None
    if is_composite(func):  # as under inference_mode; its parts tell whether it makes a view
        return func.decompose(*args, **kwargs)
    if func is aten.detach_.default:
        return args[0]
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], WeightView):
        raise RuntimeError(
            f"{func} cannot change the shape or memory of a {args[0].store.mode} weight; "
            "assign to its .data instead"
        )
    if func.overloadpacket is aten.set_:
        raise no_raw_memory(args[1])
    first = args[0] if args else None
    if isinstance(first, WeightView) and first.requires_grad and isinstance(first.store, Packed):
        first.store.excursion = None  # what is written to it now is training
    if (func.is_view or func.overloadpacket in UNMARKED_VIEWS) and isinstance(args[0], WeightView):
        return _view(func, args[0], args[1:], kwargs)
    written = written_tensors(func, args, kwargs)
    if any(isinstance(tensor, WeightView) for tensor in written):
        return write(func, args, kwargs, written)
    return _read(func, args, kwargs)


def _read(func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
    source = args[0] if args and isinstance(args[0], WeightView) else None
    if source is not None and (held := _from_packed(func, source, args[1:], kwargs)) is not None:
        return held
    if func is aten.cat.default and (flat := _flattened(args[0])) is not None:
        return flat
    if source is not None and func is TO_COPY.default:
        kwargs = kwargs | {"dtype": kwargs.get("dtype") or source.dtype}
    target = _conversion_dtype(func, args, kwargs)
    args, kwargs = tree_map_only(WeightView, lambda weight: weight.read(target), (args, kwargs))
    result = func(*args, **kwargs)
    if source is not None and isinstance(source.store, Cached):
        return _from_cached(func, source, result, kwargs)
    return result


def _conversion_dtype(func: OpOverload, args: Arguments, kwargs: Keywords) -> torch.dtype | None:
    """The dtype in which a copy reads its source, so that a packed one is rounded only once."""
    if func.overloadpacket not in _CONVERSIONS:
        return None
    if func is TO_COPY.default:
        return kwargs.get("dtype")
    dtypes = {tensor.dtype for tensor in tree_leaves(args[0])}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _view(func: OpOverload, weight: WeightView, args: Arguments, kwargs: Keywords) -> object:
    def like(shape: Tensor) -> Tensor:
        view = type(weight)(weight.store, weight.dtype, Geometry.of(shape), weight.is_inference())
        view.mark_as_view_of(weight)
        return view

    if func in _SAME_VIEW:
        return like(weight)
    if func is aten.view.dtype and args[0] != weight.dtype:
        if not isinstance(weight.store, Cached):
            raise no_raw_memory(weight)
        return weight.export().view(args[0])
    whole = torch.empty(weight.store.spec.shape, dtype=weight.dtype, device="meta")
    shapes = func(weight.within(whole), *args, **kwargs)
    return like(shapes) if isinstance(shapes, Tensor) else [like(shape) for shape in shapes]


def _from_cached(func: OpOverload, weight: WeightView, result: Any, kwargs: Keywords) -> object:
    """Keeps cached the copies that FSDP2 and DTensor make into shards, to be gathered in FP8."""
    packet = func.overloadpacket
    if packet not in _SHARDING and not (packet is aten.empty_like and kwargs.get("device")):
        return result
    if not result.is_floating_point() or not result.is_contiguous() or is_traced(result):
        return result
    store = Cached.holding(result, weight.store.spec.for_tensor(result))
    return type(weight)(store, result.dtype)


def _from_packed(func: OpOverload, weight: WeightView, args: Arguments, kwargs: Keywords) -> object:
    """A copy stays packed when a module converts its Parameter, or the device alone changes.

    Any other is an ordinary tensor, which may become a master weight or an optimizer's state.
    """
    store = weight.store
    if not isinstance(store, Packed) or not weight.is_whole or is_traced(store.codes):
        return None
    if not weight.keeps_mode:
        return None
    sharding = isinstance(weight, nn.Parameter) and not torch.is_grad_enabled()
    dtype, device = kwargs.get("dtype") or weight.dtype, kwargs.get("device") or weight.device
    if func is TO_COPY.default and dtype in FLOAT_DTYPES:
        if store.is_moving or (dtype == weight.dtype and device != weight.device):
            with torch.inference_mode(False):
                return type(weight)(store.copied(lambda part: part.to(device, copy=True)), dtype)
    elif store.is_moving and func is aten.empty_like.default:  # to_empty
        return type(weight)(store.zeros_on(device), dtype)
    elif sharding and func is aten.new_zeros.default and dtype in FLOAT_DTYPES:
        zeros = func(store.codes, *args, **kwargs | {"dtype": dtype})
        return type(weight)(Unpacked(store.spec.for_tensor(zeros), zeros), dtype)
    return None


def _flattened(tensors: list[Tensor]) -> Tensor | None:
    """Keeps every bit in DDP's `cat` of packed weights of 16-bit dtype. None for another `cat`."""
    packed = [t for t in tensors if isinstance(t, WeightView) and t.store.mode == Packed.mode]
    if not packed or any(t.ndim != 1 or t.dtype != packed[0].dtype for t in tensors):
        return None
    if packed[0].dtype.itemsize >= 4 or torch.compiler.is_compiling():
        return None
    if any(isinstance(view_base(t), nn.Parameter) for t in tensors):  # as in parameters_to_vector
        return None
    values = torch.cat([t.exact() if isinstance(t, WeightView) else t for t in tensors])
    spec = packed[0].store.spec.for_tensor(values)
    return type(packed[0])(Unpacked(spec, values), packed[0].dtype)
