"""Gradients summed over ranks as scaled fp16: two bytes an element, and no overflow."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ottava._ops import ops
from ottava._torch.process_groups import has_comm_hook, reachable, take_largest
from ottava._torch.subclass import InterceptingTensor
from ottava.distributed.collectives import as_group

_SUMS = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def _encode(rows: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Rows in fp16, under exponents that all ranks share and that leave room for their sum."""
    exponents = ops.propose_exponents(rows)
    take_largest(exponents, group)
    return ops.encode_scaled_fp16(rows, exponents, group.size()), exponents


def all_reduce_in_fp16(flat: Tensor, group: dist.ProcessGroup, factor: float = 1) -> None:
    """Replaces a vector by its sum over the ranks, times `factor`."""
    fp16, exponents = _encode(flat, group)
    dist.all_reduce(fp16, group=group)
    ops.decode_scaled_fp16(flat, fp16, exponents, group.size(), factor)


def _factor(op: Any, group: dist.ProcessGroup) -> float:
    """What a reduction multiplies its sum by. Decoding applies it, since fp16 could underflow."""
    if op == dist.ReduceOp.AVG:
        return 1 / group.size()
    return 1 if op == dist.ReduceOp.SUM else float(op.__getstate__()[1])


def sum_over(gradients: Sequence[Tensor], group: dist.ProcessGroup, in_fp16: bool) -> None:
    """Sums gradients in place, as one message."""
    flat = reachable(torch.cat([gradient.reshape(-1) for gradient in gradients]), group)
    if in_fp16:
        all_reduce_in_fp16(flat, group)
    else:
        dist.all_reduce(flat, group=group)
    for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view(gradient.shape))


@cache
def _bucket_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _reduce_bucket(
    group: dist.ProcessGroup,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """DDP's hook. On a GPU it has a stream of its own, so that the backward pass goes on."""
    flat = bucket.buffer()
    stream = _bucket_stream(flat.device) if flat.is_cuda else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(flat.device))
    done: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[flat.device] if flat.is_cuda else None
    )
    with nullcontext() if stream is None else torch.cuda.stream(stream):
        all_reduce_in_fp16(flat, group, 1 / group.size())
        done.set_result(flat)
    return done


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False) -> None:
    """The reduction between HSDP's replicas."""
    all_reduce_in_fp16(tensor, group, _factor(op, group))


class _Reduced(InterceptingTensor):
    """FSDP2's buffer, which intercepts HSDP's all-reduce where torch has no hook for that."""

    @staticmethod
    def intercept(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A user's all-reduce hook gets this buffer too, and may do anything with it.
        if func is not dist.all_reduce or kwargs["async_op"] or kwargs["op"] not in _SUMS:
            return func(*args, **kwargs)
        return _all_reduce(args[0], as_group(kwargs["group"]), kwargs["op"])


class _ReduceScatter:
    """FSDP2's reduction, which it calls on a stream of its own."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).as_subclass(_Reduced)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        fp16, exponents = _encode(input_tensor.view(group.size(), len(output_tensor)), group)
        total = torch.empty_like(fp16[0])
        dist.reduce_scatter_tensor(total, fp16.view(-1), group=group)
        own = exponents[group.rank()]
        ops.decode_scaled_fp16(output_tensor, total, own, group.size(), _factor(op, group))


def reduce_in_fp16(model: nn.Module) -> None:
    """Takes over the gradient reduction of each DDP wrapper and FSDP2 unit in `model`."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            if not has_comm_hook(module, _reduce_bucket):
                module.register_comm_hook(module.process_group, _reduce_bucket)
        elif isinstance(module, FSDPModule):
            module.set_custom_reduce_scatter(_ReduceScatter())  # type: ignore[arg-type]
            if hasattr(module, "set_custom_all_reduce"):
                with suppress(ValueError):  # a unit without replicas
                    module.set_custom_all_reduce(_all_reduce)  # type: ignore[operator]
