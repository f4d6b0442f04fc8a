"""FSDP2's own state, of which its hooks for tensor subclasses say nothing."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState


class ParameterGroup:
    """The parameters that FSDP2 gathers together. All ranks answer its questions alike."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.proxy(group)

    @property
    def ranks(self) -> dist.ProcessGroup | None:
        """The ranks that hold the shards, or None if the parameters are only replicated."""
        mesh = self._group.mesh_info
        return mesh.shard_process_group if isinstance(mesh, FSDPMeshInfo) else None

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self._group.offload_policy, CPUOffloadPolicy)

    @property
    def is_sharded(self) -> bool:
        return bool(self._group.is_sharded)

    @property
    def is_between_passes(self) -> bool:
        return bool(self._group._training_state == TrainingState.IDLE)

    @property
    def reshards_in_part(self) -> bool:
        return bool(self._group._use_post_forward_mesh)

    @property
    def reshards_after_forward(self) -> bool:
        return bool(self._group._reshard_after_forward)

    @property
    def reshards_after_backward(self) -> bool:
        return bool(self._group.reshard_after_backward)

    @property
    def reduces_gradients(self) -> bool:
        return bool(self._group.reduce_grads)

    def shards(self) -> Iterator[tuple[nn.Module, Tensor, torch.Size]]:
        """Each parameter's module, its local shard, and its unsharded shape."""
        for each in self._group.fsdp_params:
            yield each._module_info.module, each._sharded_local_tensor, each._orig_size


def groups_of(modules: Iterable[nn.Module]) -> list[object]:
    """FSDP2's own parameter groups in these modules, each once, for `ParameterGroup` to wrap."""
    states = (module._get_fsdp_state() for module in modules if isinstance(module, FSDPModule))
    return list(dict.fromkeys(filter(None, (state._fsdp_param_group for state in states))))


def all_sharded_modules() -> list[nn.Module]:
    return list(_module_state_mapping)


def finish_setup(root: Any) -> None:
    """Does early what FSDP2's first forward pass does, which replaces the shards that it pads."""
    root._get_fsdp_state()._lazy_init()
