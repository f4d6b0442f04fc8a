"""attach: tells a model and its optimizer which ranks they work with."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ottava._torch.modules import has_hook
from ottava._torch.optimizers import inner_optimizer
from ottava.distributed.checkpoint.folder import plain_name
from ottava.distributed.collectives import as_group
from ottava.distributed.fsdp import gathering
from ottava.distributed.optim.gradients import reduce_in_fp16
from ottava.distributed.optim.ranks import ranks_of, uses_fp16
from ottava.nn import delayed
from ottava.nn.checks import require_module
from ottava.nn.layer import STATE_KEY
from ottava.optim import AdamW
from ottava.optim.live import ParameterState

GATHER_MODES = ("on-demand", "all")

AnyGroup = dist.ProcessGroup | DeviceMesh


def attach(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    group: AnyGroup | None = None,
    *,
    gather: str = "on-demand",
    stages: AnyGroup | None = None,
    summed: Mapping[Tensor, AnyGroup] | None = None,
) -> None:
    """Sets up the collectives that a model and its optimizer cannot find for themselves.

    Call it on every rank, after DDP, `parallelize_module` and `fully_shard`.

    Args:
        model: the outermost module. Under FSDP2, each of its forward passes then agrees on the
            scales of all its weights in one collective.
        optimizer: with `grads="fp16"`, DDP and FSDP2 then send gradients in fp16.
        group: the ranks that run these same layers; by default all. Delayed scaling takes the
            largest of their amaxes, in one all-reduce a step.
        gather: "on-demand" makes FSDP2 gather the FP8 orientation that each pass needs, where all
            ranks are sure to need the same, and "all" both orientations at once.
        stages: this rank's pipeline. The gradient norm and the decision to skip cover it.
        summed: parameters whose gradient the step first sums over a group, such as an embedding
            that two stages hold.
    """
    require_module(model, "attach")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
    if gather not in GATHER_MODES:
        raise ValueError(f"gather must be one of {GATHER_MODES}, not {gather!r}")
    peers = as_group(group)
    pipeline = None if stages is None else as_group(stages)
    if pipeline and set(dist.get_process_group_ranks(pipeline)) & _others(peers):
        raise ValueError("group must hold only the ranks of this pipeline stage")
    if pipeline or summed:
        _span_stages(optimizer, pipeline, summed or {})

    delayed.watch(model).group = peers
    gathering.plan_gathers(model, gather == "all")
    if not has_hook(model, _find_scales):
        model.register_load_state_dict_pre_hook(_find_scales)
    if optimizer and ranks_of(optimizer) and uses_fp16(inner_optimizer(optimizer).param_groups):
        reduce_in_fp16(model)


def _others(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group)) - {dist.get_rank()}


def _span_stages(
    optimizer: Optimizer | None, stages: dist.ProcessGroup | None, summed: Mapping[Tensor, AnyGroup]
) -> None:
    inner, ranks = optimizer and inner_optimizer(optimizer), optimizer and ranks_of(optimizer)
    if not (optimizer and ranks and isinstance(inner, AdamW)):
        raise TypeError("stages and summed need an ottava.optim.AdamW")
    stepped = {id(p) for options in optimizer.param_groups for p in options["params"]}
    if not stepped.issuperset(map(id, summed)):
        raise ValueError("summed names a parameter that the optimizer does not have")
    ranks.summed = {parameter: as_group(group) for parameter, group in summed.items()}
    ranks.stages = stages
    for parameter in summed:  # so that the next step works out its weight in the norm
        if isinstance(held := inner.state.get(parameter), ParameterState):
            held.info = None


def _find_scales(model: nn.Module, state: dict[str, object], prefix: str, *_: object) -> None:
    """Gives scale states their wrappers' prefixes, as set_state_dict does for parameters only."""
    for name, module in model.named_modules():
        key = f"{name}.{STATE_KEY}".lstrip(".")
        bare = prefix + plain_name(model, key)
        if vars(module).get("scale_state") is not None and bare in state:
            state[prefix + key] = state.pop(bare)
