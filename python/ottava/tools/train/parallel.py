"""`ottava train` on the ranks that torchrun starts."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ottava.distributed import ColwiseParallel, RowwiseParallel, attach
from ottava.distributed.checkpoint.storage import on_every_rank
from ottava.optim import AdamW
from ottava.tools import values
from ottava.tools.errors import UsageError
from ottava.tools.train.data import Corpus
from ottava.tools.train.settings import Settings
from ottava.tools.train.trainer import Trainer, optimizer_arguments

_SEQUENCE = Shard(1)


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("under torchrun")
    group.add_argument(
        "--parallel",
        choices=("ddp", "zero", "fsdp"),
        help="how ranks share a batch (default: ddp, or fsdp with --tensor-parallel)",
    )
    group.add_argument(
        "--tensor-parallel",
        type=values.count,
        default=1,
        metavar="N",
        help="split each block, and the sequence, over N ranks",
    )


@contextmanager
def joined(arguments: Namespace) -> Iterator[None]:
    """Join the other ranks, if torchrun started any. Only the first one prints and logs."""
    with ExitStack() as stack:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            if arguments.device.type == "cuda":
                arguments.device = _own_gpu(arguments.device)
                torch.cuda.set_device(arguments.device)
            dist.init_process_group(dist.get_default_backend_for_device(arguments.device))
            stack.push(_leave)
        if not dist.is_initialized():
            if arguments.parallel or arguments.tensor_parallel > 1:
                raise UsageError("--parallel and --tensor-parallel need torchrun")
        elif arguments.compare or arguments.model:
            raise UsageError("--compare and --model run in one process, not under torchrun")
        elif arguments.resume and arguments.resume.is_file():
            raise UsageError(f"{arguments.resume} was saved without torchrun: resume it so too")
        elif dist.get_rank() > 0:
            arguments.log = None
            nowhere = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        yield


def _leave(failure: type[BaseException] | None, *_: object) -> None:
    """A rank that failed just exits: NCCL would make it wait for those that wait for it."""
    if failure is None:
        # gloo aborts a process that exits while its threads still hold Python's tensors.
        dist.barrier()
        dist.destroy_process_group()


def _own_gpu(device: torch.device) -> torch.device:
    index = int(os.environ["LOCAL_RANK"])
    if device.index is not None:
        raise UsageError(f"each rank takes a GPU of its own: give --device cuda, not {device}")
    if index >= torch.cuda.device_count():
        raise UsageError(f"torchrun started more ranks than the {index} GPUs here")
    return torch.device("cuda", index)


def trainers(
    settings: Settings, arguments: Namespace
) -> Callable[[Settings, torch.device], Trainer]:
    """Return what makes a trainer for this process."""
    if not dist.is_initialized():
        return Trainer
    _check_split(settings, arguments.parallel)
    return partial(ParallelTrainer, how=arguments.parallel)


def check_same_text(corpus: Corpus) -> None:
    """Refuse text that differs between the ranks, as that of a pipe which they share does."""
    if len(set(on_every_rank(lambda: corpus.fingerprint))) > 1:
        raise UsageError("--data gave the ranks different text: each must read the same files")


def _check_split(settings: Settings, how: str | None) -> None:
    """Refuse sizes that the ranks cannot share."""
    ranks, split = dist.get_world_size(), settings.tensor_parallel
    for name, size in (
        ("the number of ranks", ranks),
        ("--heads", settings.heads),
        ("--context", settings.context),
    ):
        if size % split:
            raise UsageError(f"--tensor-parallel {split} must divide {name}, {size}")
    if settings.batch % (ranks // split):
        raise UsageError(f"{ranks // split} ranks cannot share --batch {settings.batch} evenly")
    if split > 1 and how not in (None, "fsdp"):
        raise UsageError(f"--tensor-parallel goes with --parallel fsdp, not {how}")
    if settings.weights == "packed" and (how == "fsdp" or 1 < split < ranks):
        raise UsageError("FSDP2 cannot shard --weights packed: use --weights cached")


class ParallelTrainer(Trainer):
    """Takes the steps that one process would, with a part of each micro-batch on each rank."""

    def __init__(self, settings: Settings, device: torch.device, how: str | None) -> None:
        split = settings.tensor_parallel
        shape = dist.get_world_size() // split, split
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "tensor"))
        self._how = how or ("ddp" if split == 1 else "fsdp" if shape[0] > 1 else None)
        self._passes = 0
        super().__init__(settings, device)
        attach(self.model, self.optimizer)

    def _build_model(self) -> nn.Module:
        model: Any = super()._build_model()
        if self.settings.tensor_parallel > 1:
            _split_blocks(model, self._mesh["tensor"])
        if self._how == "fsdp":
            for unit in (*model.blocks, model):
                fully_shard(unit, mesh=self._mesh["data"])
        elif self._how:
            return DistributedDataParallel(model, gradient_as_bucket_view=True)
        return model  # type: ignore[no-any-return]

    def _build_optimizer(self) -> torch.optim.Optimizer:
        groups, options = optimizer_arguments(self.model, self.settings)
        if self._how != "zero":
            return AdamW(groups, **options)
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        return ZeroRedundancyOptimizer(groups, AdamW, **options)

    def loss(self, windows: Tensor) -> Tensor:
        """Return this rank's loss, weighted so that the mean over the ranks is that of all."""
        data = self._mesh["data"]
        own = windows[data.get_local_rank() :: data.size()]
        self._passes += torch.is_grad_enabled()
        accumulating = self._passes % self.settings.accumulate != 0
        is_ddp = isinstance(self.model, DistributedDataParallel)
        with self.model.no_sync() if is_ddp and accumulating else nullcontext():  # type: ignore[operator]
            # A rank that gets none of the last validation windows still joins the collectives.
            loss = super().loss(own if len(own) else windows)
        return loss * (len(own) * data.size() / len(windows))

    def _finite(self, loss: Tensor) -> float:
        dist.all_reduce(loss)
        return super()._finite(loss / dist.get_world_size())


def _split_blocks(model: Any, mesh: DeviceMesh) -> None:
    for block in model.blocks:
        block.attention.heads //= mesh.size()
        _group_rows(block.attention.qkv_proj.weight, 3, mesh.size())
        _group_rows(block.mlp.gate_up_proj.weight, 2, mesh.size())
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=_SEQUENCE),
        "blocks.*.*_norm": SequenceParallel(use_local_output=True),
        "blocks.*.attention.qkv_proj": ColwiseParallel(input_layouts=_SEQUENCE),
        "blocks.*.attention.o_proj": RowwiseParallel(output_layouts=_SEQUENCE),
        "blocks.*.mlp.gate_up_proj": ColwiseParallel(input_layouts=_SEQUENCE),
        "blocks.*.mlp.down_proj": RowwiseParallel(output_layouts=_SEQUENCE),
        "norm": SequenceParallel(use_local_output=True),
        "lm_head": ColwiseParallel(input_layouts=_SEQUENCE, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


@torch.no_grad()
def _group_rows(weight: Tensor, parts: int, ranks: int) -> None:
    """Reorder a merged projection so that each rank's rows hold its share of every part."""
    rows = torch.arange(len(weight), device=weight.device).view(parts, ranks, -1)
    weight.copy_(weight[rows.transpose(0, 1).flatten()])
