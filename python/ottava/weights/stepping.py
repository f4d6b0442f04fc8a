"""ottava's AdamW on held weights: a packed one is updated where it is, without being unpacked."""

from typing import TYPE_CHECKING, Any

from ottava._meta import register_without_result
from ottava._ops import ops
from ottava.weights.cached import Cached
from ottava.weights.packed import Packed, expose

if TYPE_CHECKING:
    from ottava.weights.tensor import Float8Weight


register_without_result("ottava::adamw_update_packed")


def can_step(kind: type["Float8Weight"], weights: list[Any]) -> bool:
    """Whether `step` takes these; any others go the way of every operator that writes."""
    return all(
        isinstance(weight, kind)
        and (type(weight.store) is Cached or (type(weight.store) is Packed and weight.is_whole))
        for weight in weights
    )


def step(weights: list["Float8Weight"], *arguments: Any) -> None:
    """ops.adamw_update, in one call for each mode."""
    arguments = arguments[:-1]  # the master weights, which only vectors have
    kinds = [type(weight.store) for weight in weights]
    for kind, update in ((Cached, _step_cached), (Packed, _step_packed)):
        chosen = [i for i, found in enumerate(kinds) if found is kind]
        if chosen:
            own = arguments if len(chosen) == len(weights) else _select(chosen, *arguments)
            update([weights[i] for i in chosen], *own)


def _step_cached(weights: list[Any], *arguments: Any) -> None:
    Cached.open([weight.store for weight in weights])
    ops.adamw_update([weight.exact() for weight in weights], *arguments, [])


def _step_packed(weights: list[Any], *arguments: Any) -> None:
    stores: list[Packed] = [weight.store for weight in weights]
    for store in stores:
        store.need_remainder()
    expose(stores)
    ops.adamw_update_packed(
        [store.codes for store in stores],
        [store.remainder for store in stores],
        [side for store in stores for side in store.layout.sides(False)],
        " ".join([store.layout.text for store in stores]),
        *arguments,
    )


def _select(chosen: list[int], *arguments: Any) -> tuple[Any, ...]:
    """The arguments for some of the parameters."""
    lists = arguments[:5]  # gradients, their scales if any, moments, steps and offsets
    return *([each[i] for i in chosen] if each else [] for each in lists), *arguments[5:]
