"""A rank's part of a weight in FP8, with the codes that one process would give it.

A weight is one matrix whose rows are its leading axes. Its codes depend on the shape of its blocks:
fprop takes the recipe's, and dgrad, which multiplies by the transpose, takes that shape transposed.
With square blocks or a single scale, one set of codes serves both.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._ops import ops
from ottava._ops.layout import Block, block_grid, matrix_shape, rules_of
from ottava._torch.process_groups import take_largest
from ottava._torch.tensors import foreach_add_
from ottava.recipe import Cast, as_block, cast_text
from ottava.weights.cached import Cached, Reuse
from ottava.weights.dither import Dither


def block_of(cast: Cast, transposed: bool) -> Block:
    rows, cols = as_block(cast.block)
    return (cols, rows) if transposed else (rows, cols)


class Split:
    """How FSDP2 cuts a tensor of `shape` into equal chunks, of which the last may be padding."""

    def __init__(self, local: Sequence[int], shape: Sequence[int], group: dist.ProcessGroup):
        self.shape, self.group = tuple(shape), group
        self.axis = next((i for i in range(1, len(shape)) if local[i] != shape[i]), 0)
        chunk = list(shape)
        chunk[self.axis] = -(-shape[self.axis] // group.size())
        self.chunk = tuple(chunk)

    @property
    def matrix(self) -> tuple[int, int]:
        return matrix_shape(self.shape)

    @property
    def corner(self) -> tuple[int, int] | None:
        """Where this rank's chunk starts in the matrix; None unless it is one window of it."""
        if self.axis == 0:
            return self.group.rank() * math.prod(self.chunk[:-1]), 0
        if self.axis == len(self.shape) - 1:
            return 0, self.group.rank() * self.chunk[-1]
        return None

    def padded(self, local: Tensor, dtype: torch.dtype) -> Tensor:
        if local.shape == self.chunk:
            return local.to(dtype)
        chunk = local.new_zeros(self.chunk, dtype=dtype)
        chunk[: len(local)] = local
        return chunk

    def unpadded(self, joined: Tensor) -> Tensor:
        """The matrix, from all chunks joined along the split axis."""
        return joined.view(-1)[: math.prod(self.shape)].view(self.matrix)


class Shard:
    """The FP8 codes of this rank's chunk of a cached weight.

    Attributes:
        codes: for each block shape, of the padded chunk's shape.
        scales: for each block shape, of the whole matrix, as the ranks last agreed on them.
        is_settled: whether they did so for the forward pass that is under way.
        casts: how often the codes were cast, counted on the device.
        ready: the event that follows the last agreement.
    """

    def __init__(self, cast: Cast, split: Split, device: torch.device) -> None:
        self.cast, self.split = cast, split
        self.grids = {
            block: block_grid(block, *split.matrix)
            for block in (block_of(cast, False), block_of(cast, True))
        }
        # A power of two travels, and is kept, as one byte.
        in_a_byte = rules_of(cast.text).gives_powers_of_two
        self.scale_dtype = torch.float8_e8m0fnu if in_a_byte else torch.float32
        size = sum(map(math.prod, self.grids.values())) * self.scale_dtype.itemsize
        with torch.inference_mode(False):
            self.proposals = torch.zeros(size, dtype=torch.uint8, device=device)
            self.codes = {block: self.proposals.new_zeros(split.chunk) for block in self.grids}
            self.stamp = torch.zeros(1, dtype=torch.int64, device=device)
            self.casts = torch.zeros_like(self.stamp)
        self.ready: Any = None
        self._gathers = 0
        self.scales: dict[Block, Tensor] = {}
        self.is_settled = False

    @property
    def nbytes(self) -> int:
        held = self.proposals, *self.codes.values(), *self.scales.values()
        return sum(tensor.nbytes for tensor in held)

    def use(self) -> None:
        """Starts a gather. FSDP2's stream need not have waited for the one that cast the codes."""
        _stream(self.stamp.device).wait_event(self.ready)
        self._gathers += 1

    def reuse(self) -> Reuse:
        """Counts the gathers that reused the codes, and the casts. Waits for the device."""
        casts = int(self.casts)
        return Reuse(max(self._gathers - casts, 0), casts)

    def propose(self, values: Tensor, skip: Tensor) -> None:
        for block, scales in self._by_block(self.proposals).items():
            ops.propose_scales(scales, values, *self._placement(block), skip)

    def adopt(self, agreed: Tensor, values: Tensor, skip: Tensor, dither: Dither) -> None:
        self.scales = self._by_block(agreed)
        for block, scales in self.scales.items():
            codes = self.codes[block][: len(values)].flatten(0, -2)
            row, col, cast = self._placement(block)
            ops.cast_shard(codes, scales, values, row, col, dither.added_to(cast), skip)

    def _placement(self, block: Block) -> tuple[int, int, str]:
        assert self.split.corner is not None
        return *self.split.corner, cast_text(self.cast.format, block, self.cast.scale)

    def _by_block(self, table: Tensor) -> dict[Block, Tensor]:
        parts = table.view(self.scale_dtype).split(list(map(math.prod, self.grids.values())))
        return {
            block: part.view(grid)
            for (block, grid), part in zip(self.grids.items(), parts, strict=True)
        }


def _stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def agree(shards: Iterable[tuple[Shard, Cached, Tensor]]) -> None:
    """Brings shards up to date with their stores' values, in one all-reduce for each recipe.

    The collective always runs, because a write may have reached one rank alone. The devices skip
    the measuring where nothing was written, and the casts where no rank's part was.
    """
    batches: dict[tuple[dist.ProcessGroup, torch.dtype], list[tuple[Shard, Cached, Tensor]]] = {}
    for entry in shards:
        batches.setdefault((entry[0].split.group, entry[0].scale_dtype), []).append(entry)
    with torch.inference_mode(False), torch.no_grad():
        for (group, dtype), batch in batches.items():
            _agree(batch, group, torch.float32 if dtype == torch.float32 else torch.uint8)


def _agree(
    batch: list[tuple[Shard, Cached, Tensor]], group: dist.ProcessGroup, dtype: torch.dtype
) -> None:
    shards, stores, values = zip(*batch, strict=True)
    clocks = torch.cat([store.clock for store in stores])
    unchanged = (clocks == torch.cat([shard.stamp for shard in shards])) & (clocks > 0)
    for shard, local, skip in zip(shards, values, unchanged.int().split(1), strict=True):
        shard.propose(local, skip)

    parts = [(~unchanged).to(dtype), *(shard.proposals.view(dtype) for shard in shards)]
    table = torch.cat(parts)
    take_largest(table, group)
    changed, *agreed = table.split(list(map(len, parts)))

    skips, stamps = (changed == 0).int().split(1), clocks.split(1)
    for (shard, store, local), scales, skip, stamp in zip(
        batch, agreed, skips, stamps, strict=True
    ):
        shard.adopt(scales, local, skip, store.spec.dither)
        shard.stamp = stamp
    foreach_add_([shard.casts for shard in shards], (changed != 0).long().split(1))
    ready = _stream(table.device).record_event()
    for shard in shards:
        shard.ready = ready
