"""Sorts parameters into batches, and keeps that plan until something that it rests on changes.

Users may replace a gradient, a parameter's data, its state or an option between any two steps, so
each step looks at them all. It does so a whole list at a time: the body of a Python loop would
take longer than the update of a small tensor. Between steps nothing here holds a tensor, so what a
user drops is freed at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, eq, itemgetter
from typing import Any

from torch import Tensor

from ottava._torch.dtensor import is_dtensor_type, local_part
from ottava.optim.batch import Batch, Members
from ottava.optim.gradient import ScaledGradient
from ottava.optim.live import StateInfo
from ottava.optim.options import Group, storage_options

InfoOf = Callable[[Tensor, Group], StateInfo]

# A state fits its parameter only while these stay the same.
geometry = attrgetter("device", "dtype", "shape")


class ParameterLists:
    """The parameters of some groups as they are now, with this process's part of each tensor."""

    def __init__(self, groups: Sequence[tuple[Group, Sequence[Tensor]]]) -> None:
        self.groups = groups
        self.parameters: list[Tensor] = []
        for _, parameters in groups:
            self.parameters += parameters
        self._locals, self._types = _local_parts(self.parameters)
        self._gradients, self._gradient_types = _local_parts([p.grad for p in self.parameters])

    def outline(self) -> tuple[object, ...]:
        """All that sorting reads here, apart from `geometries`."""
        groups = [(id(group), len(each), storage_options(group)) for group, each in self.groups]
        return groups, list(map(id, self.parameters)), self._types, self._gradient_types

    def geometries(self) -> Iterator[object]:
        """Yields each geometry, as a list of this many tuples would wake the garbage collector."""
        return map(geometry, self._locals)

    def without_gradient(self) -> list[int]:
        return [i for i, gradient in enumerate(self._gradients) if gradient is None]

    def sort(self, info_of: InfoOf) -> list[Members]:
        """The members of each batch. `info_of` makes a parameter's state fit for a step."""
        batches: dict[tuple[object, ...], Members] = {}
        groups = (group for group, parameters in self.groups for _ in parameters)
        for i, group in enumerate(groups):
            if self._gradients[i] is None:
                continue
            info = info_of(self.parameters[i], group)
            scaled = self._gradient_types[i] is ScaledGradient
            traits = info.device, info.norm_weight, info.share, scaled
            key = id(group), self._types[i], traits
            if key not in batches:
                batches[key] = Members(group, *traits)
            batches[key].add(i, info)
        return list(batches.values())

    def batch(self, members: Members, states: Sequence[dict[str, Any]]) -> Batch:
        """Collects the members' current parameters, gradients and state tensors."""
        gradients, scales = _pick(self._gradients, members.positions), []
        if members.scaled:
            gradients, scales = [g.payload for g in gradients], [g.scale for g in gradients]
        return Batch(
            members,
            parameters=_pick(self._locals, members.positions),
            gradients=gradients,
            scales=scales,
            moments=_each(states, "moments"),
            steps=_each(states, "step"),
            masters=_each(states[: members.master_count], "master"),
        )


class BatchPlan:
    """One step's batches, and what must stay the same for them to serve a later step."""

    def __init__(
        self, lists: ParameterLists, states: Mapping[Tensor, Any], info_of: InfoOf
    ) -> None:
        self._members = lists.sort(info_of)
        self._groups = [group for group, _ in lists.groups]  # so that their ids stay theirs
        self._outline = lists.outline(), _outline(states)
        self._geometries = list(lists.geometries())
        self.idle = lists.without_gradient()
        # Looking states up by parameter would hash tensors, which runs Python code.
        places = {id(parameter): place for place, parameter in enumerate(states)}
        self._places = [
            [places[id(lists.parameters[i])] for i in each.positions] for each in self._members
        ]

    def holds_for(self, lists: ParameterLists, states: Mapping[Tensor, Any]) -> bool:
        is_same = (lists.outline(), _outline(states)) == self._outline
        return is_same and all(map(eq, lists.geometries(), self._geometries))

    def batches(self, lists: ParameterLists, states: Mapping[Tensor, Any]) -> list[Batch]:
        held = list(states.values())
        return [
            lists.batch(members, _pick(held, places))
            for members, places in zip(self._members, self._places, strict=True)
        ]


def _outline(states: Mapping[Tensor, object]) -> tuple[list[int], list[StateInfo | None]]:
    return list(map(id, states)), list(map(getattr, states.values(), repeat("info"), repeat(None)))


def _pick(values: list[Any], indices: list[int]) -> Sequence[Any]:
    picked = itemgetter(*indices)(values)
    return picked if len(indices) > 1 else [picked]


def _each(states: Sequence[dict[str, Any]], key: str) -> list[Any]:
    return list(map(dict.get, states, repeat(key)))


def _local_parts(tensors: list[Any]) -> tuple[list[Any], list[type]]:
    """Each tensor's `local_part`, and the type of that."""
    types = list(map(type, tensors))
    if not any(map(is_dtensor_type, set(types))):
        return tensors, types
    parts = list(map(local_part, tensors))
    return parts, list(map(type, parts))
