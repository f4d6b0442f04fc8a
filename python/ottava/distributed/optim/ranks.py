"""What ottava.optim.AdamW needs of other ranks: whole gradients, and the norm of all of them."""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ottava._torch.dtensor import local_part, set_local_part, with_local_part
from ottava._torch.optimizers import inner_optimizer
from ottava._torch.process_groups import reachable
from ottava._torch.tensors import foreach_copy_
from ottava.distributed.optim.gradients import sum_over
from ottava.distributed.optim.states import first_element, to_local, to_portable
from ottava.optim import AdamW
from ottava.optim.batch import Batch
from ottava.optim.gradient import ScaledGradient
from ottava.optim.live import StateInfo
from ottava.optim.options import Group
from ottava.optim.state import TORCH_MOMENTS
from ottava.weights import mode_of

Groups = tuple[dist.ProcessGroup, ...]


class Ranks:
    """An optimizer's place among the ranks.

    Parameters that the same groups shard form a *share* of the squared norm, which is summed over
    those groups alone. So a replicated parameter counts once, on any mesh.

    Attributes:
        shares: the groups of each share.
        partition: the ranks among which ZeroRedundancyOptimizer divides the parameters.
        stages: this rank's pipeline.
        summed: parameters whose gradients are still to be summed over a group.
    """

    def __init__(self) -> None:
        _watch_partitions()
        self.shares: list[Groups] = [()]
        self.partition: dist.ProcessGroup | None = None
        self.stages: dist.ProcessGroup | None = None
        self.summed: dict[Tensor, dist.ProcessGroup] = {}

    def place(self, parameter: Tensor, info: StateInfo, held: dict[str, Any]) -> None:
        """Records how a parameter is spread over the ranks, in its info and in its new state."""
        if self.stages and (tied := self.summed.get(parameter)):
            pipeline = set(dist.get_process_group_ranks(self.stages))
            info.norm_weight = 1 / len(pipeline.intersection(dist.get_process_group_ranks(tied)))
        if not isinstance(parameter, DTensor):
            return
        # torch's flattened state dicts load only the names that the live state has.
        held |= dict.fromkeys(TORCH_MOMENTS[: 2 + info.format.amsgrad])
        mesh = parameter.device_mesh
        groups = tuple(
            mesh.get_group(axis)
            for axis, placement in enumerate(parameter.placements)
            if not placement.is_replicate() and mesh.size(axis) > 1
        )
        if groups not in self.shares:
            self.shares.append(groups)
        info.share, info.offset = self.shares.index(groups), first_element(parameter)
        info.as_dtensor = partial(
            DTensor.from_local,
            device_mesh=mesh,
            placements=parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )

    def finish_gradients(self, groups: list[Group]) -> None:
        """Does the sums that no wrapper does: of partial DTensors, and those in `summed`."""
        pending: dict[dist.ProcessGroup, list[Tensor]] = {}
        for parameter in [p for each in groups for p in each["params"] if isinstance(p, DTensor)]:
            for group in _relabel_as_summed(parameter):
                pending.setdefault(group, []).append(local_gradient(parameter.grad))
        for tied, group in self.summed.items():
            if tied.requires_grad:
                if tied.grad is None:  # the other ranks may have one
                    tied.grad = torch.zeros_like(tied)
                pending.setdefault(group, []).append(local_gradient(tied.grad))
        for group, gradients in pending.items():
            sum_over(gradients, group, uses_fp16(groups))

    def squared_norm(self, batches: list[Batch], device: torch.device) -> Tensor:
        """The squared norm of the gradients of all ranks."""
        by_share = torch.zeros(len(self.shares), dtype=torch.float64, device=device)
        for batch in batches:
            batch.add_squared_norm(by_share[batch.members.share])
        for group in dict.fromkeys(group for share in self.shares for group in share):
            parts = [by_share[i] for i, share in enumerate(self.shares) if group in share]
            foreach_copy_(parts, list(_summed(torch.stack(parts), group).unbind()))
        total = by_share.sum()
        for others in filter(None, (self.partition, self.stages)):
            total = _summed(total, others)
        return total

    @staticmethod
    def hold_in_fp16(gradient: Tensor) -> None:
        """Encodes a shard's gradient as scaled fp16. FSDP2 and autograd go on adding to it."""
        local = local_gradient(gradient)
        if isinstance(gradient, DTensor) and type(local) is Tensor:
            if local.is_cpu and gradient.device_mesh.device_type == "cuda":
                torch.cuda.current_stream().synchronize()  # FSDP2's copy to the host is under way
            set_local_part(gradient, ScaledGradient.encode(local))

    @staticmethod
    def make_portable(saved: dict[str, Any], groups: list[Group]) -> None:
        """Gives the states of shards, in a state dict, the form that fits any mesh."""
        for group, saved_group in zip(groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                held = saved["state"].get(key)
                if held and isinstance(parameter, DTensor):
                    saved["state"][key] = to_portable(held, parameter)
                elif held:  # torch's set_state_dict broadcasts from one device only
                    held["layout"] = held["layout"].to(held["moments"].device)

    @staticmethod
    def own_parts(states: dict[Tensor, Any]) -> dict[Tensor, Any]:
        """This rank's part of each state in a checkpoint."""
        return {parameter: to_local(saved, parameter) for parameter, saved in states.items()}


def uses_fp16(groups: list[Group]) -> bool:
    return any(group["grads"] == "fp16" for group in groups)


def _summed(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    sent = reachable(values, group)
    dist.all_reduce(sent, group=group)
    return sent.to(values.device)


def local_gradient(gradient: Any) -> Tensor:
    """This rank's part of a gradient, once any collective that makes it has ended."""
    if not isinstance(gradient, DTensor):
        return gradient  # type: ignore[no-any-return]
    if wait := getattr(local_part(gradient), "trigger_wait", None):
        set_local_part(gradient, wait())
    return local_part(gradient)


def _relabel_as_summed(parameter: DTensor) -> list[dist.ProcessGroup]:
    """Gives the gradient its parameter's placements, and returns the sums that this leaves due."""
    gradient, mesh = parameter.grad, parameter.device_mesh
    if gradient is None:
        return []
    if not isinstance(gradient, DTensor):
        raise TypeError("the gradient of a DTensor parameter must be a DTensor")
    local = local_gradient(gradient)
    pairs = list(zip(gradient.placements, parameter.placements, strict=True))
    differing = [axis for axis, (found, wanted) in enumerate(pairs) if found != wanted]
    if any(pairs[axis] != (Partial(), Replicate()) for axis in differing):
        parameter.grad = gradient.redistribute(placements=parameter.placements)
        local_gradient(parameter.grad)
        return []
    if differing:
        parameter.grad = with_local_part(parameter, local)
    return [mesh.get_group(axis) for axis in differing]


def ranks_of(optimizer: torch.optim.Optimizer) -> Ranks | None:
    """The Ranks of ottava's AdamW, or None for another. Under ZeRO it learns its partition."""
    inner = inner_optimizer(optimizer)
    if not isinstance(inner, AdamW):
        return None
    ranks = inner.ranks = inner.ranks if isinstance(inner.ranks, Ranks) else Ranks()
    if inner is not optimizer and ranks.partition is None:
        _join_partition(optimizer, ranks)
    return ranks


def _join_partition(outer: Any, ranks: Ranks) -> None:
    parameters = [parameter for group in outer.param_groups for parameter in group["params"]]
    if outer.parameters_as_bucket_view and any(mode_of(p) == "packed" for p in parameters):
        raise ValueError("packed weights cannot be views: use parameters_as_bucket_view=False")
    ranks.partition = outer.process_group


def _before_any_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if inner_optimizer(optimizer) is not optimizer:
        ranks_of(optimizer)


@cache
def _watch_partitions() -> None:
    """Detects a ZeroRedundancyOptimizer around ours, which would clip by a part of the norm."""
    register_optimizer_step_pre_hook(_before_any_step)
