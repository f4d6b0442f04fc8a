"""Sorts parameters into batches, once for as long as nothing changes that the order rests on.

Users may replace a gradient, a parameter's data, its state or an option between any two steps, so
each step looks at them all. It does so a whole list at a time: the body of a Python loop would
take longer than the update of a small tensor. Between steps nothing here holds a tensor, so what a
user drops is freed at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from ottava._dtensor import local_part
from ottava.optim.batch import Batch
from ottava.optim.gradient import ScaledGradient
from ottava.optim.live import Slot
from ottava.optim.options import Group, storage_options

SlotOf = Callable[[Tensor, Group], Slot]

# What a state must fit.
geometry = attrgetter("device", "dtype", "shape")


class Survey:
    """The parameters of some groups as they are now, with this process's part of each tensor."""

    def __init__(self, groups: Sequence[tuple[Group, Sequence[Tensor]]]) -> None:
        self.groups = groups
        self.parameters: list[Tensor] = []
        for _, parameters in groups:
            self.parameters += parameters
        self._locals, self._types = _local_parts(self.parameters)
        self._gradients, self._gradient_types = _local_parts([p.grad for p in self.parameters])

    def outline(self) -> tuple[Any, ...]:
        """All that sorting reads here."""
        groups = [(id(group), len(each), storage_options(group)) for group, each in self.groups]
        parameters = list(map(id, self.parameters)), list(map(geometry, self._locals))
        return groups, parameters, self._types, self._gradient_types

    def without_gradient(self) -> list[int]:
        return [i for i, gradient in enumerate(self._gradients) if gradient is None]

    def sort(self, slot_of: SlotOf) -> list[Batch]:
        """Batches still to be filled. `slot_of` makes a parameter's state fit for a step."""
        batches: dict[tuple[Any, ...], Batch] = {}
        groups = (group for group, parameters in self.groups for _ in parameters)
        for i, group in enumerate(groups):
            if self._gradients[i] is None:
                continue
            slot = slot_of(self.parameters[i], group)
            scaled = self._gradient_types[i] is ScaledGradient
            traits = slot.device, slot.norm_weight, slot.share, scaled
            key = id(group), self._types[i], traits
            if key not in batches:
                batches[key] = Batch(group, *traits)
            batches[key].add(i, slot)
        return list(batches.values())

    def filled(self, batch: Batch, states: list[dict[str, Any]]) -> Batch:
        """A copy with these parameters and gradients, and the tensors of their states."""
        parameters = [self._locals[i] for i in batch.positions]
        gradients, scales = [self._gradients[i] for i in batch.positions], []
        if batch.scaled:
            gradients, scales = [g.payload for g in gradients], [g.scale for g in gradients]
        return replace(
            batch,
            parameters=parameters,
            gradients=gradients,
            scales=scales,
            moments=_each(states, "moments"),
            steps=_each(states, "step"),
            masters=_each(states[: batch.master_count], "master"),
        )


class Order:
    """A survey's batches, and what must stay the same for them to serve a later step."""

    def __init__(self, survey: Survey, states: Mapping[Tensor, Any], slot_of: SlotOf) -> None:
        self._batches = survey.sort(slot_of)
        self._groups = [group for group, _ in survey.groups]  # so that their ids stay theirs
        self._outline = survey.outline(), _outline(states)
        self.idle = survey.without_gradient()
        # Looking states up by parameter would hash tensors, which runs Python code.
        places = {id(parameter): place for place, parameter in enumerate(states)}
        self._places = [
            [places[id(survey.parameters[i])] for i in batch.positions] for batch in self._batches
        ]

    def holds_for(self, survey: Survey, states: Mapping[Tensor, Any]) -> bool:
        return (survey.outline(), _outline(states)) == self._outline

    def batches(self, survey: Survey, states: Mapping[Tensor, Any]) -> list[Batch]:
        held = list(states.values())
        return [
            survey.filled(batch, [held[place] for place in places])
            for batch, places in zip(self._batches, self._places, strict=True)
        ]


def _outline(states: Mapping[Tensor, Any]) -> tuple[list[int], list[Slot | None]]:
    return list(map(id, states)), list(map(getattr, states.values(), repeat("slot"), repeat(None)))


def _each(states: list[dict[str, Any]], key: str) -> list[Any]:
    return list(map(dict.get, states, repeat(key)))


def _local_parts(tensors: list[Any]) -> tuple[list[Any], list[type]]:
    """Each tensor's `local_part`, and the type of that."""
    types = list(map(type, tensors))
    if not any(hasattr(kind, "_local_tensor") for kind in set(types)):
        return tensors, types
    parts = list(map(local_part, tensors))
    return parts, list(map(type, parts))
