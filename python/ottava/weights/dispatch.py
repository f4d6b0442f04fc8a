"""What each of PyTorch's operators does with a Float8Weight."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ottava.weights.cached import Cached
from ottava.weights.store import Store, is_traced

if TYPE_CHECKING:
    from ottava.weights.tensor import Float8Weight

aten: Any = torch.ops.aten

# Gives [form, token] for a weight that has this FP8 form, else [values]. It is how compiled code
# reaches a store: Dynamo records the call, and tracing then sees only what the store does.
torch.library.define(
    "ottava::weight_operand", "(Tensor weight, str recipe, bool transposed) -> Tensor[]"
)
weight_operand: Any = torch.ops.ottava.weight_operand.default
torch.library.impl("ottava::weight_operand", "default", lambda weight, *_: [weight.clone()])

_SAME_VIEW = {aten.detach.default, aten.alias.default}
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_COPIES = {aten.copy_, aten._foreach_copy_, aten.fill_, aten.zero_}
# FSDP2 and DTensor build shards with these, and a shard must stay cached to be gathered in FP8.
_SHARDING = {aten.new_zeros, aten.clone, aten._to_copy, aten._pin_memory, aten.constant_pad_nd}


def no_raw_memory(weight: "Float8Weight") -> RuntimeError:
    return RuntimeError(
        f"a {weight.store.mode} weight gives no access to raw memory: take its values from "
        'state_dict(), or convert again with weights="plain"'
    )


def run(kind: type["Float8Weight"], func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Float8Weight.__torch_dispatch__."""
    if func is weight_operand:
        weight = args[0]
        parts = weight.fp8_operand(*args[1:]) or (weight.read(),)
        return [part for part in parts if part is not None]
    if _is_composite(func):  # as under inference_mode; its parts tell whether it makes a view
        return func.decompose(*args, **kwargs)
    if func is aten.detach_.default:
        return args[0]
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], kind):
        raise RuntimeError(
            f"{func} cannot change the shape or memory of a {args[0].store.mode} weight; "
            "assign to its .data instead"
        )
    if (func.is_view or func.overloadpacket in _UNMARKED_VIEWS) and isinstance(args[0], kind):
        return _view(func, args[0], args[1:], kwargs)
    written = _written(func, args, kwargs)
    if any(isinstance(tensor, kind) for tensor in written):
        return _write(kind, func, args, kwargs, written)

    args_read, kwargs_read = tree_map_only(kind, kind.read, (args, kwargs))
    result = func(*args_read, **kwargs_read)
    if args and isinstance(args[0], kind) and _stays_held(func, args[0], result, kwargs):
        store = args[0].store
        return kind(store.holding(result, store.layout.for_tensor(result)), result.dtype)
    return result


@cache
def _is_composite(func: OpOverload) -> bool:
    return func.namespace == "aten" and func._can_decompose()


def _view(func: OpOverload, weight: "Float8Weight", args: Any, kwargs: dict[str, Any]) -> Any:
    def like(shape: Tensor) -> Tensor:
        geometry = shape.shape, shape.stride(), shape.storage_offset()
        view = type(weight)(weight.store, weight.dtype, geometry, weight.is_inference())  # type: ignore[arg-type]
        torch._functionalize_unsafe_set(view, weight)  # so that torch, too, knows them as aliases
        return view

    if func in _SAME_VIEW:
        return like(weight)
    if func is aten.view.dtype and args[0] != weight.dtype:
        if not isinstance(weight.store, Cached):
            raise no_raw_memory(weight)
        return weight.export().view(args[0])
    whole = torch.empty(weight.store.layout.shape, dtype=weight.dtype, device="meta")
    shapes = func(weight.within(whole), *args, **kwargs)
    return like(shapes) if isinstance(shapes, Tensor) else [like(shape) for shape in shapes]


@cache
def _written_arguments(func: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = func._schema.arguments
    if func.namespace == "c10d" and func._schema.name.endswith("_"):
        return ((0, arguments[0].name),)  # these schemas mark no write
    return tuple(
        (index, argument.name)
        for index, argument in enumerate(arguments)
        if argument.alias_info and argument.alias_info.is_write
    )


def _written(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [
        tensor
        for index, name in _written_arguments(func)
        for tensor in tree_leaves(args[index] if index < len(args) else kwargs.get(name))
    ]


def _write(
    kind: type["Float8Weight"],
    func: OpOverload,
    args: Any,
    kwargs: dict[str, Any],
    written: list[Any],
) -> Any:
    opened: dict[Store, Tensor] = {}
    weights: dict[int, Tensor] = {}

    def open_values(weight: "Float8Weight") -> Tensor:
        if weight.store not in opened:
            opened[weight.store] = weight.store.exact()
        values = weight.within(opened[weight.store])
        weights[id(values)] = weight
        return values

    args, kwargs = tree_map_only(kind, open_values, (args, kwargs))
    result = func(*args, **kwargs)
    by_mode: dict[type[Store], dict[Store, Tensor]] = {}
    for tensor in written:
        if isinstance(tensor, kind):
            by_mode.setdefault(type(tensor.store), {})[tensor.store] = opened[tensor.store]
    for mode, stores in by_mode.items():
        mode.commit(list(stores.items()), func.overloadpacket not in _COPIES)
    return tree_map_only(Tensor, lambda tensor: weights.get(id(tensor), tensor), result)


def _stays_held(func: OpOverload, weight: "Float8Weight", result: Any, kwargs: Any) -> bool:
    """Whether a new tensor made from a weight is one too, rather than an ordinary tensor."""
    packet = func.overloadpacket
    to_empty = packet is aten.empty_like and kwargs.get("device") is not None
    if not (to_empty or packet in _SHARDING):
        return False
    return result.is_floating_point() and result.is_contiguous() and not is_traced(result)
