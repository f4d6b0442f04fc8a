"""Keeps `optimizer.state` fit for a step, whatever users and frameworks have done to it.

As in torch's optimizers there is no state before the first step, so that a framework can still
shard, move or replace the parameters at no cost. From then on each trainable parameter has one,
with a gradient or without, because distributed checkpoints load only what is already there.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ottava._ops.layout import FLOAT_DTYPES
from ottava._torch.dtensor import local_part
from ottava.optim import live, options, state
from ottava.optim.batch import Batch
from ottava.optim.checkpoint import SavedStates
from ottava.optim.live import ParameterState, StateInfo
from ottava.optim.options import Group
from ottava.optim.ranks import Ranks
from ottava.optim.skips import SkipCounter
from ottava.optim.sorting import BatchPlan, ParameterLists, geometry
from ottava.weights.store import is_captured


class Owner(Protocol):
    """What a StateKeeper needs of its optimizer."""

    state: Any
    param_groups: list[Group]
    ranks: Ranks | None
    skips: SkipCounter


class StateKeeper:
    """Makes and checks states. It holds no optimizer, as a cycle would keep a dropped one alive."""

    def __init__(self) -> None:
        self._signature = object()  # tells this optimizer's StateInfos from another's
        self._plan: BatchPlan | None = None
        self._places: dict[int, tuple[int, int]] = {}  # by id: hashing a tensor runs Python code
        self._decoded: list[live.DecodedMoment] = []

    def batches(self, optimizer: Owner) -> list[Batch]:
        """Batches all parameters that have a gradient, by the last step's plan if that holds."""
        self._decoded = live.still_held(self._decoded)
        lists = ParameterLists([(group, group["params"]) for group in optimizer.param_groups])
        if self._plan is None or not self._plan.holds_for(lists, optimizer.state):
            _forget_unused(optimizer)
            self.complete(optimizer)
            self._plan = BatchPlan(lists, optimizer.state, partial(self._info_of, optimizer))
        for index in self._plan.idle:
            parameter = lists.parameters[index]
            if getattr(parameter, "main_grad", None) is not None and parameter.requires_grad:
                raise RuntimeError(
                    f"{_name(optimizer, parameter)} has its gradient in main_grad, and AdamW reads "
                    "only .grad: copy it there before step()"
                )
        return self._plan.batches(lists, optimizer.state)

    def batch_of(self, optimizer: Owner, parameter: Tensor, group: Group) -> Batch:
        lists = ParameterLists([(group, [parameter])])
        (members,) = lists.sort(partial(self._info_of, optimizer))
        return lists.batch(members, [optimizer.state[parameter]])

    def group_of(self, optimizer: Owner, parameter: Tensor) -> Group | None:
        """The parameter's group, or None if it has been taken out of the groups."""
        groups = optimizer.param_groups
        try:
            index, position = self._places[id(parameter)]
            if groups[index]["params"][position] is parameter:
                return groups[index]
        except LookupError:
            pass
        self._places = {
            id(each): (index, position)
            for index, group in enumerate(groups)
            for position, each in enumerate(group["params"])
        }
        place = self._places.get(id(parameter))
        return None if place is None else groups[place[0]]

    def complete(self, optimizer: Owner) -> None:
        """Gives each trainable parameter a state."""
        for parameter, group in _members(optimizer.param_groups):
            if parameter.requires_grad and state.is_blank(optimizer.state.get(parameter, {})):
                self._info_of(optimizer, parameter, group)

    def settle(self, optimizer: Owner) -> None:
        """Brings each existing state to the format and device that its group asks for."""
        for parameter, group in _members(optimizer.param_groups):
            if not state.is_blank(optimizer.state.get(parameter, {})):
                self._info_of(optimizer, parameter, group)

    def for_saving(self, optimizer: Owner) -> dict[Any, Any]:
        """The states as plain dicts, with any moments under torch's names encoded again."""
        members = list(_members(optimizer.param_groups))
        held = optimizer.state
        if not all(state.is_blank(held.get(parameter, {})) for parameter, _ in members):
            self.complete(optimizer)
        for parameter, group in members:
            found = held.get(parameter, {})
            if not state.is_blank(found) and dict.get(found, "moments") is None:
                self._info_of(optimizer, parameter, group)
        return {key: live.snapshot(value) for key, value in held.items()}

    def check(self, optimizer: Owner, groups: list[Group], states: Mapping[Tensor, Any]) -> None:
        """Refuses saved states that do not fit these groups."""
        for parameter, group in _members(groups):
            saved, wanted = states[parameter], _format(parameter, group)
            # Accelerator.prepare hands the live moments back, and decoding them would take memory.
            own = dict.get(optimizer.state.get(parameter, {}), "moments")
            is_live = own is not None and saved.get("moments") is own
            with _naming(optimizer, parameter):
                state.check(saved, wanted, local_part(parameter).device, trust_moments=is_live)

    def load(self, optimizer: Owner, saved: SavedStates) -> None:
        """Replaces one state after another, so that at most one exists twice."""
        ids = {id(parameter) for parameter in saved.ours}
        for key in [key for key in optimizer.state if id(key) not in ids]:
            del optimizer.state[key]
        optimizer.state.update(saved.others)
        has_started = not all(map(state.is_blank, saved.ours.values()))
        for parameter, group in _members(optimizer.param_groups):
            old = live.snapshot(optimizer.state.pop(parameter, {}))
            ours, users = saved.ours[parameter], saved.users[parameter]
            if users:
                optimizer.state[parameter] = ParameterState(users)
            if not state.is_blank(ours) or (has_started and parameter.requires_grad):
                self.adopt(optimizer, parameter, group, ours, set(map(id, old.values())))

    def _info_of(self, optimizer: Owner, parameter: Tensor, group: Group) -> StateInfo:
        """Brings the parameter's state, whoever put it there, to its group's format and device."""
        found = optimizer.state.get(parameter, {})
        info: StateInfo | None = getattr(found, "info", None)
        if info and info.checked_for == _conditions(self._signature, parameter, group):
            return info
        held = live.snapshot(found)
        return self.adopt(optimizer, parameter, group, held, set(map(id, held.values())))

    def adopt(
        self,
        optimizer: Owner,
        parameter: Tensor,
        group: Group,
        source: Mapping[str, Any],
        reusable: Collection[int],
    ) -> StateInfo:
        check_dtype(parameter)
        device = local_part(parameter).device
        if is_captured(device):
            raise RuntimeError(
                "a CUDA graph would make the optimizer's state again in each replay: take one step "
                "before capturing, or pass capturable=True"
            )
        conditions = _conditions(self._signature, parameter, group)
        info = StateInfo(
            conditions, _format(parameter, group), device, state.needs_master(parameter)
        )
        with _naming(optimizer, parameter), torch.inference_mode(False), torch.no_grad():
            tensors = state.adopt(
                source,
                info.format,
                device,
                offload=group["offload"],
                with_master=info.has_master,
                reusable=reusable,
            )
        if optimizer.ranks:
            optimizer.ranks.place(parameter, info, tensors)
        if device.type == "cuda":
            optimizer.skips.counts(device)  # moves them now, which a CUDA graph could not
        held = optimizer.state.get(parameter, {})
        if not isinstance(held, ParameterState):
            held = ParameterState(held)
        self._decoded += held.fill(tensors, info)
        optimizer.state[parameter] = held
        return info


def check_dtype(parameter: Tensor) -> None:
    if parameter.dtype not in FLOAT_DTYPES:
        raise TypeError(f"parameters must be float32, bfloat16 or float16, not {parameter.dtype}")


def _members(groups: list[Group]) -> Iterator[tuple[Tensor, Group]]:
    return ((parameter, group) for group in groups for parameter in group["params"])


def _format(parameter: Tensor, group: Group) -> state.StateFormat:
    return state.StateFormat(group["states"], bool(group["amsgrad"]), local_part(parameter).shape)


def _conditions(signature: object, parameter: Tensor, group: Group) -> tuple[object, ...]:
    storage = options.storage_options(group)
    return signature, id(parameter), geometry(local_part(parameter)), storage


def _forget_unused(optimizer: Owner) -> None:
    """Drops the states of parameters that left before their first update. Others may return."""
    ids = {id(parameter) for parameter, _ in _members(optimizer.param_groups)}
    for key, held in list(optimizer.state.items()):
        is_ours = isinstance(held, ParameterState) and held.info and held.keys() <= state.KEYS
        if is_ours and id(key) not in ids and (held["step"].is_meta or held["step"] == 0):
            del optimizer.state[key]


def _name(optimizer: Owner, parameter: Tensor) -> str:
    parameters = (each for each, _ in _members(optimizer.param_groups))
    return f"parameter {next(i for i, each in enumerate(parameters) if each is parameter)}"


@contextmanager
def _naming(optimizer: Owner, parameter: Tensor) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the state of {_name(optimizer, parameter)}: {error}") from None
