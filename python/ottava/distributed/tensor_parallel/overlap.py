"""GEMMs that overlap with an all-gather or a reduce-scatter, one rank's chunk at a time."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ottava._torch.autograd import wants_derivative
from ottava.distributed.collectives import Exchange, as_group
from ottava.distributed.tensor_parallel.operand import Operand, multiply
from ottava.tensor import Float8Tensor, as_operand, quantize, sibling


class Gather(Exchange):
    """An all-gather of an operand, under way. `data` and `scales` have a leading axis of ranks."""

    def __init__(self, local: Operand, group: dist.ProcessGroup, same_scales: bool = False) -> None:
        super().__init__(group)
        self.cast = local.cast
        self.data = self._with_room_for_all(local.data)
        self.scales = None
        travelling = [self.data]
        if local.scales is not None and same_scales:
            self.scales = local.scales.expand(self.size, -1, -1)
        elif local.scales is not None:
            self.scales = self._with_room_for_all(local.scales)
            travelling.append(self.scales)
        own = [part[self.rank] for part in travelling]
        for destination, source in self.rounds():
            self.start(destination, own, source, (part[source] for part in travelling))

    def _with_room_for_all(self, local: Tensor) -> Tensor:
        chunks = local.new_empty(self.size, *local.shape)
        chunks[self.rank].copy_(local)
        return chunks

    def chunk(self, rank: int) -> Operand:
        scales = None if self.scales is None else self.scales[rank]
        return Operand(self.data[rank], scales, self.cast)

    def multiply(
        self, out: Tensor, b_t: Operand, bias: Tensor | None, gemm: int | None = None
    ) -> None:
        """Writes each rank's chunk times b_t.T into out[rank], as it arrives."""
        b_t = b_t.laid_out()
        for rank in self.arrivals():
            target = out[rank]
            result = target if target.is_contiguous() else target.new_empty(target.shape)
            multiply(result, self.chunk(rank), b_t, bias, precision=out.dtype, gemm=gemm)
            if result is not target:
                target.copy_(result)


class Scatter(Exchange):
    """A GEMM whose reduce-scatter is under way. chunks[r] holds the rows that rank r gets."""

    def __init__(
        self,
        chunks: Sequence[Operand],
        b_t: Operand,
        bias: Tensor | None,
        group: dist.ProcessGroup,
        shape: Sequence[int],
        dtype: torch.dtype,
        gemm: int | None = None,
    ) -> None:
        super().__init__(group)
        b_t = b_t.laid_out()
        self._terms = b_t.data.new_empty(self.size, *shape, dtype=dtype)
        for destination, source in self.rounds():
            term = self._terms.new_empty(shape)
            multiply(term, chunks[destination], b_t, precision=dtype, gemm=gemm)
            self.start(destination, [term], source, [self._terms[source]])
        # This rank's own term comes last, and hides the last message.
        multiply(self._terms[self.rank], chunks[self.rank], b_t, bias, precision=dtype, gemm=gemm)

    def result(self) -> Tensor:
        """Waits for the other ranks' terms, and adds all in fp32, in the order of the ranks."""
        self.wait()
        return self._terms.sum(0, dtype=self._terms.dtype)


def all_gather_matmul(
    a: Float8Tensor | Tensor,
    b: Float8Tensor | Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Float8Tensor]:
    """Joins the ranks' `a` along the first axis, in FP8, and returns (that @ b + bias, that).

    Args:
        a: this rank's [M, ..., K], of the same shape and blocks on every rank. Each rank's
            scales travel with its codes. An ordinary tensor goes through `ottava.quantize`.
        b: [K, N]; likewise.
        bias: N elements.
        group: the ranks; by default all of them.
        dtype: of the result.
    """
    group = as_group(group)
    a, b = _checked(a, b, bias, dtype)
    local = _operand(a)
    rows, (height, width) = len(local.data), local.block
    if height != -1 and rows % height:
        raise ValueError(f"blocks of {height} rows cannot be joined after {rows} rows")

    gather = Gather(local, group)
    result = torch.empty(
        gather.size * a.shape[0], *a.shape[1:-1], b.shape[1], dtype=dtype, device=a.device
    )
    gather.multiply(result.unflatten(0, (gather.size, a.shape[0])), _operand(b.t()), bias)
    assert gather.scales is not None
    codes = gather.data.view(*result.shape[:-1], a.shape[-1])
    if rows == 0:
        return result, sibling(a, codes, a.scales, local.block)
    block = rows if height == -1 else height, width
    return result, sibling(a, codes, gather.scales.flatten(0, 1), block)


def matmul_reduce_scatter(
    a: Float8Tensor | Tensor,
    b: Float8Tensor | Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Sums a @ b over the ranks, adds `bias` once, and returns this rank's part of the first axis.

    Args:
        a: this rank's [M, ..., K], where the number of ranks divides M. An ordinary tensor goes
            through `ottava.quantize`.
        b: [K, N]; likewise. K may differ between ranks.
        bias: N elements.
        group: the ranks; by default all of them.
        dtype: of the result, and of the terms that travel.
    """
    group = as_group(group)
    a, b = _checked(a, b, bias, dtype)
    if a.shape[0] % group.size():
        raise ValueError(f"{group.size()} ranks cannot share a first axis of {a.shape[0]} evenly")
    whole = _operand(a)
    rows, height = len(whole.data) // group.size(), whole.block[0]
    if height != -1 and rows % height:
        raise ValueError(f"blocks of {height} rows cannot be split after {rows} rows")

    chunks = [whole.rows(rank * rows, rows) for rank in range(group.size())]
    shape = a.shape[0] // group.size(), *a.shape[1:-1], b.shape[1]
    return Scatter(chunks, _operand(b.t()), bias, group, shape, dtype).result()


def _operand(x: Float8Tensor) -> Operand:
    return Operand(*as_operand(x))


def _checked(
    a: Float8Tensor | Tensor, b: Float8Tensor | Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Float8Tensor, Float8Tensor]:
    """Refuses bad arguments before any message is under way."""
    for argument in (a, b, bias):
        if isinstance(argument, Tensor) and wants_derivative(argument):
            raise ValueError(
                "this product has no gradient: detach its arguments, or use ColwiseParallel and "
                "RowwiseParallel"
            )
    a, b = (x if isinstance(x, Float8Tensor) else quantize(x) for x in (a, b))
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    no_rows = _operand(a).rows(0, 0)
    out = torch.empty(0, b.shape[1], dtype=dtype, device=a.device)
    multiply(out, no_rows, _operand(b.t()), bias, precision=dtype)
    return a, b
