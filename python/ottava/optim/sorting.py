"""Sorts parameters into batches, once for as long as nothing changes that the order rests on.

Users may replace a gradient, a parameter's data, its state or an option between any two steps, so
each step looks at them all. It does so a whole list at a time: the body of a Python loop would
take longer than the update of a small tensor.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from ottava._dtensor import local_part
from ottava.optim.batch import Batch, Slot
from ottava.optim.gradient import ScaledGradient
from ottava.optim.options import Group, storage_options

SlotOf = Callable[[Tensor, Group], Slot]


class Survey:
    """The parameters of some groups as they are now, with this process's part of each tensor."""

    def __init__(self, groups: Sequence[tuple[Group, Sequence[Tensor]]]) -> None:
        self.groups = groups
        self.parameters: list[Tensor] = []
        for _, parameters in groups:
            self.parameters += parameters
        self._locals, self._types = _local_parts(self.parameters)
        self._gradients, self._gradient_types = _local_parts([p.grad for p in self.parameters])
        self._devices = list(map(attrgetter("device"), self._locals))

    def outline(self) -> tuple[Any, ...]:
        """All that sorting reads here, apart from which objects the groups and parameters are."""
        options = [(len(parameters), storage_options(group)) for group, parameters in self.groups]
        return options, self._types, self._gradient_types, self._devices

    def sort(self, slot_of: SlotOf) -> list[Batch]:
        """Batches still to be filled. `slot_of` makes a parameter's state fit for a step."""
        batches: dict[tuple[Any, ...], Batch] = {}
        groups = (group for group, parameters in self.groups for _ in parameters)
        for i, group in enumerate(groups):
            if self._gradients[i] is None:
                continue
            slot, scaled = (
                slot_of(self.parameters[i], group),
                self._gradient_types[i] is ScaledGradient,
            )
            traits = self._devices[i], slot.norm_weight, slot.share, scaled
            key = id(group), self._types[i], traits
            if key not in batches:
                batches[key] = Batch(group, *traits)
            batches[key].add(i, slot)
        return list(batches.values())

    def filled(self, batch: Batch) -> Batch:
        """A copy with these parameters and gradients; the batch itself keeps none alive."""
        parameters = [self._locals[i] for i in batch.positions]
        gradients, scales = [self._gradients[i] for i in batch.positions], []
        if batch.scaled:
            gradients, scales = [g.payload for g in gradients], [g.scale for g in gradients]
        return replace(batch, parameters=parameters, gradients=gradients, scales=scales)


class Order:
    """A survey's batches, and what must stay the same for them to serve a later step."""

    def __init__(self, survey: Survey, states: Mapping[Tensor, Any], slot_of: SlotOf) -> None:
        self.batches = survey.sort(slot_of)
        self._outline, self._objects = survey.outline(), _objects(survey, states)
        self._states = [[states[survey.parameters[i]] for i in b.positions] for b in self.batches]
        self._is_settled = all(batch.is_settled for batch in self.batches)

    def holds_for(self, survey: Survey, states: Mapping[Tensor, Any]) -> bool:
        objects = _objects(survey, states)
        return (
            self._is_settled
            and survey.outline() == self._outline
            and len(objects) == len(self._objects)
            and _are_same(objects, self._objects)
            and all(
                _are_same([state.get("moments") for state in held], batch.moments)
                and _are_same([state.get("step") for state in held], batch.steps)
                for batch, held in zip(self.batches, self._states, strict=True)
            )
        )


def _objects(survey: Survey, states: Mapping[Tensor, Any]) -> list[Any]:
    """Looking states up by parameter would hash tensors, which runs Python code."""
    return [*(group for group, _ in survey.groups), *survey.parameters, *states, *states.values()]


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(is_, first, second))


def _local_parts(tensors: list[Any]) -> tuple[list[Any], list[type]]:
    """Each tensor's `local_part`, and the type of that."""
    types = list(map(type, tensors))
    if not any(hasattr(kind, "_local_tensor") for kind in set(types)):
        return tensors, types
    parts = list(map(local_part, tensors))
    return parts, list(map(type, parts))
