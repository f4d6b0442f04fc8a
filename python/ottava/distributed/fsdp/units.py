"""Which orientations each of FSDP2's gathers must bring."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ottava._torch.fsdp import ParameterGroup, all_sharded_modules, groups_of
from ottava.weights import Float8Weight


class Unit(ParameterGroup):
    """One of FSDP2's parameter groups, and what its earlier passes have needed.

    Attributes:
        gathers_all: whether `attach` asked for both orientations in every gather.
        wants_both: the passes (True for backward) that have been seen to need both orientations.
        gathered: what has been gathered of each of its weights, in FSDP2's order.
    """

    def __init__(self, group: object) -> None:
        super().__init__(group)
        self.gathers_all = False
        self.wants_both: set[bool] = set()
        self.gathered: list[Any] = []

    @property
    def always_needs_both(self) -> bool:
        return self.gathers_all or not self.reshards_after_forward

    def needs_both(self, in_backward: bool, is_frozen: bool) -> bool:
        """Whether the gather that starts now must bring both orientations of a weight.

        One may be left to be fetched later only if every rank would then ask for it. FSDP2 makes
        all ranks run a layer only when it reduces that layer's gradient in each pass.
        """
        if self.always_needs_both or in_backward in self.wants_both:
            return True
        if not in_backward:  # after unshard(), either pass may follow
            return self.is_between_passes
        if not self.reduces_gradients:
            self.wants_both.add(True)
        return is_frozen or not (self.reduces_gradients and self.reshards_after_backward)

    def weights(self) -> Iterator[tuple[nn.Module, Float8Weight, torch.Size]]:
        """Each cached or packed shard, with its module and its unsharded shape."""
        for module, local, shape in self.shards():
            if isinstance(local, Float8Weight):
                yield module, local, shape


_by_group: "weakref.WeakKeyDictionary[object, Unit]" = weakref.WeakKeyDictionary()
_by_layer: "weakref.WeakKeyDictionary[nn.Module, Unit]" = weakref.WeakKeyDictionary()


def units_in(model: nn.Module) -> list[Unit]:
    return _units(list(model.modules()))


def unit_of(layer: nn.Module) -> Unit:
    """The unit in which FSDP2 has sharded this module's cached or packed weight."""
    if layer not in _by_layer:
        modules = all_sharded_modules()  # keeps a discarded model's units alive meanwhile
        for unit in _units(modules):
            _by_layer.update({module: unit for module, _, _ in unit.weights()})
    return _by_layer[layer]


def _units(modules: list[nn.Module]) -> list[Unit]:
    groups = groups_of(modules)
    return [_by_group.get(group) or _by_group.setdefault(group, Unit(group)) for group in groups]
