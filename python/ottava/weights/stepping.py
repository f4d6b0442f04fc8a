"""ottava's AdamW on held weights: a packed one is updated where it is, without being unpacked."""

from typing import Any

from torch import Tensor

from ottava._ops import ops
from ottava._ops.optim import UpdateArguments
from ottava.weights.cached import Cached
from ottava.weights.packed import Packed, expose
from ottava.weights.view import WeightView


def can_step(weights: list[Tensor]) -> bool:
    """Whether `step` takes these; any others go the way of every operator that writes."""
    return all(
        isinstance(weight, WeightView)
        and (type(weight.store) is Cached or (type(weight.store) is Packed and weight.is_whole))
        for weight in weights
    )


def step(weights: list[WeightView], *others: Any) -> None:
    """ops.adamw_update, in one call for each mode."""
    *shared, _masters = others  # only vectors have master weights
    arguments = UpdateArguments(*shared)
    kinds = [type(weight.store) for weight in weights]
    for kind, update in ((Cached, _step_cached), (Packed, _step_packed)):
        chosen = [i for i, found in enumerate(kinds) if found is kind]
        if len(chosen) == len(weights):
            update(weights, arguments)
        elif chosen:
            update([weights[i] for i in chosen], arguments.select(chosen))


def _step_cached(weights: list[Any], arguments: UpdateArguments) -> None:
    Cached.open([weight.store for weight in weights])
    ops.adamw_update([weight.exact() for weight in weights], *arguments, [])


def _step_packed(weights: list[Any], arguments: UpdateArguments) -> None:
    stores: list[Packed] = [weight.store for weight in weights]
    for store in stores:
        store.ensure_remainder()
    expose(stores)
    ops.adamw_update_packed(
        [store.codes for store in stores],
        [store.remainder for store in stores],
        [side for store in stores for side in store.spec.sides],
        " ".join([store.spec.text for store in stores]),
        *arguments,
    )
