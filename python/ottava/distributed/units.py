"""What FSDP2 will do with the parameters that it gathers together.

Its hooks for tensor subclasses say nothing of this, so here, and only here, its own state is read.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from ottava.weights import Float8Weight


class Unit:
    """One of FSDP2's parameter groups. All ranks answer its questions alike.

    Attributes:
        gathers_all: whether `attach` asked for both layouts in every gather.
        wants_both: the passes (True for backward) that have been seen to need both layouts.
        gathered: its weights' gathered forms, in FSDP2's order.
    """

    def __init__(self, group: Any) -> None:
        self._group = weakref.proxy(group)
        self.gathers_all = False
        self.wants_both: set[bool] = set()
        self.gathered: list[Any] = []

    @property
    def ranks(self) -> dist.ProcessGroup | None:
        """Those that hold the shards; None if the parameters are only replicated."""
        mesh = self._group.mesh_info
        return mesh.shard_process_group if isinstance(mesh, FSDPMeshInfo) else None

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self._group.offload_policy, CPUOffloadPolicy)

    @property
    def reshards_in_part(self) -> bool:
        return bool(self._group._use_post_forward_mesh)

    @property
    def always_needs_both(self) -> bool:
        return self.gathers_all or not self._group._reshard_after_forward

    def needs_both(self, in_backward: bool, is_frozen: bool) -> bool:
        """Whether the gather that starts now must bring both layouts of a weight.

        A layout may be left to be fetched later only if every rank would then ask for it. FSDP2
        makes all ranks run a layer only when it reduces that layer's gradient in each pass.
        """
        group = self._group
        if self.always_needs_both or in_backward in self.wants_both:
            return True
        if not in_backward:  # after unshard(), either pass may follow
            return group._training_state == TrainingState.IDLE  # type: ignore[no-any-return]
        if not group.reduce_grads:
            self.wants_both.add(True)
        return is_frozen or not (group.reduce_grads and group.reshard_after_backward)

    def weights(self) -> Iterator[tuple[nn.Module, Float8Weight, torch.Size]]:
        """Each cached or packed shard, with its module and its unsharded shape."""
        for parameter in self._group.fsdp_params:
            local = parameter._sharded_local_tensor
            if isinstance(local, Float8Weight):
                yield parameter._module_info.module, local, parameter._orig_size

    @property
    def is_sharded(self) -> bool:
        return bool(self._group.is_sharded)


_by_group: "weakref.WeakKeyDictionary[Any, Unit]" = weakref.WeakKeyDictionary()
_by_layer: "weakref.WeakKeyDictionary[nn.Module, Unit]" = weakref.WeakKeyDictionary()


def units_in(model: nn.Module) -> list[Unit]:
    return _units(list(model.modules()))


def unit_of(layer: nn.Module) -> Unit:
    """Of a module whose cached or packed weight FSDP2 has sharded."""
    if layer not in _by_layer:
        modules = list(_module_state_mapping)  # keeps a discarded model's units alive meanwhile
        for unit in _units(modules):
            _by_layer.update({module: unit for module, _, _ in unit.weights()})
    return _by_layer[layer]


def _units(modules: list[nn.Module]) -> list[Unit]:
    states = (module._get_fsdp_state() for module in modules if isinstance(module, FSDPModule))
    groups = dict.fromkeys(filter(None, (state._fsdp_param_group for state in states)))
    return [_by_group.get(group) or _by_group.setdefault(group, Unit(group)) for group in groups]


def finish_setup(root: Any) -> None:
    """Does early what FSDP2's first forward pass does, which replaces the shards that it pads."""
    root._get_fsdp_state()._lazy_init()
