"""FSDP2 gathers cached weights in FP8.

Each pass gathers the orientations that its unit may need. If a recomputation turns out to need the
other one, the whole unit fetches that at once, and from then on it travels with the prefetch. So do
a weight's exact values once code has read them. Such a fetch starts only if every rank asks for it.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from ottava._ops.layout import Block
from ottava._torch.autograd import is_in_backward
from ottava._torch.compiler import never_compiled
from ottava._torch.dtensor import local_part
from ottava._torch.fsdp import finish_setup
from ottava._torch.modules import has_hook
from ottava.distributed.fsdp.gathered import GatheredWeight
from ottava.distributed.fsdp.rendezvous import Rendezvous
from ottava.distributed.fsdp.shards import Shard, Split, agree, block_of
from ottava.distributed.fsdp.units import Unit, unit_of, units_in
from ottava.nn.layer import Float8Layer
from ottava.recipe import Cast
from ottava.weights import Float8Weight
from ottava.weights.cached import Cached, Reuse

# What one all-gather brings: the codes under this block shape, or for None the exact values.
Content = Block | None


@dataclass
class _GatherHistory:
    """What is known of a layer from its earlier gathers."""

    exact_in: set[bool] = field(default_factory=set)  # passes that read values; True is backward
    carried_count: int = 0  # the orientations in FSDP2's collective, whose buffers are sized once


_histories: "weakref.WeakKeyDictionary[nn.Module, _GatherHistory]" = weakref.WeakKeyDictionary()
_shards: "weakref.WeakKeyDictionary[Cached, Shard]" = weakref.WeakKeyDictionary()
_settled: "weakref.WeakKeyDictionary[nn.Module, list[Shard]]" = weakref.WeakKeyDictionary()
_started: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()

_READ_WAIT = 60.0  # seconds; a lone read is a common mistake, and must not look like a hang

_LONE_READ = (
    "FSDP2 gathered this weight in FP8, so its values take another all-gather, and the other ranks "
    "did not read it at this point. Read it on every rank, in the same order, or convert with "
    'weights="plain"'
)
_LONE_ORIENTATION = (
    "this pass needs a weight's other FP8 orientation, and the other ranks did not ask for it at "
    "this point. If ranks recompute different layers, call ottava.distributed.attach with "
    'gather="all"'
)


class _Gather:
    """One gather of one weight: what FSDP2's collective carries, and what travels beside it."""

    def __init__(
        self, shard: Shard, local: Tensor, dtype: torch.dtype, unit: Unit, history: _GatherHistory
    ) -> None:
        self.shard, self.dtype, self.unit, self.history = shard, dtype, unit, history
        self.in_backward = is_in_backward()
        self.scales = shard.scales
        self.carried: list[Block] = []
        self.beside: dict[Content, tuple[Tensor, dist.Work]] = {}
        self.local = local
        self.is_copy = False  # whether `local` copies an offloaded shard, and must be freed
        # The group's ranks start their gathers in one order, so a count names this among them.
        group = shard.split.group
        _started[group] = _started.get(group, 0) + 1
        self.ranks = Rendezvous(group, local.device, str(_started[group]))

    def start(self, content: Content) -> None:
        split = self.shard.split
        chunk = (
            split.padded(self.local, self.dtype) if content is None else self.shard.codes[content]
        )
        chunks = chunk.new_empty(split.group.size(), *split.chunk)
        work = dist.all_gather_into_tensor(
            chunks.view(-1), chunk.view(-1), split.group, async_op=True
        )
        self.beside[content] = chunks, work

    def finish(self, content: Content) -> Tensor:
        chunks, work = self.beside.pop(content)
        work.wait()
        return _used_here(chunks).movedim(0, self.shard.split.axis).contiguous()


class _Unsharded:
    """What has been gathered of a weight since FSDP2 last freed it."""

    def __init__(self) -> None:
        self.owned: list[Tensor] = []  # FSDP2 keeps this list, and frees what it finds there

    def receive(self, gather: _Gather, outputs: tuple[Tensor, ...]) -> None:
        self.gather = gather
        self.owned.clear()
        self._matrices: dict[Content, Tensor] = {
            block: gather.shard.split.unpadded(output)
            for block, output in zip(gather.carried, outputs, strict=True)
        }
        if gather.is_copy:
            self.owned += [gather.local, *gather.shard.codes.values()]
        for tensor in (*self.owned, *gather.scales.values()):
            _used_here(tensor)
        for content in list(gather.beside):
            self._keep(content)

    def operand(self, transposed: bool) -> tuple[Tensor, Tensor]:
        block = block_of(self.gather.shard.cast, transposed)
        codes, scales = self._matrix(block), self.gather.scales[block]
        return (codes.t(), scales.t()) if transposed else (codes, scales)

    def tensors(self) -> list[Tensor]:
        return list(self._matrices.values())

    def values(self) -> Tensor:
        return self._matrix(None).view(self.gather.shard.split.shape)

    def _matrix(self, content: Content) -> Tensor:
        carried = self._matrices[self.gather.carried[0]]
        if carried.numel() and not carried.untyped_storage().nbytes():
            raise RuntimeError("FSDP2 has freed this gathered weight: unshard() its module first")
        gather = self.gather
        if content is None and content not in self._matrices:
            if not gather.ranks.all_ask("values", _READ_WAIT):
                raise RuntimeError(_LONE_READ)
            gather.history.exact_in.add(gather.in_backward)
            self.fetch([None])
        elif content not in self._matrices:
            if not gather.unit.gathered[0].gather.ranks.all_ask("orientations"):
                raise RuntimeError(_LONE_ORIENTATION)
            # In one order, whichever of the unit's layers a rank runs first.
            gather.unit.wants_both.add(gather.in_backward)
            for weight in gather.unit.gathered:
                weight.fetch(weight.gather.shard.codes)
        return self._matrices[content]

    def fetch(self, contents: Iterable[Content]) -> None:
        for content in contents:
            if content not in self._matrices:
                self.gather.start(content)
                self._keep(content)

    def _keep(self, content: Content) -> None:
        self.owned.append(self.gather.finish(content))
        self._matrices[content] = self.gather.shard.split.unpadded(self.owned[-1])


def _used_here(tensor: Tensor) -> Tensor:
    """Keeps the allocator of FSDP2's own stream from reusing a tensor while this one reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream())
    return tensor


def _shard(unit: Unit, module: nn.Module, weight: Float8Weight, shape: torch.Size) -> Shard | None:
    """The weight's Shard, made on first use, or None if it is not gathered in FP8."""
    store = weight.store
    if not isinstance(store, Cached):
        raise RuntimeError(
            f'FSDP2 cannot shard a {store.mode} weight: convert with weights="cached", whose '
            "shards it gathers in FP8"
        )
    if unit.reshards_in_part:
        raise ValueError(
            'FSDP2 takes no number for reshard_after_forward with weights="cached": give True or '
            'False, or convert with weights="plain"'
        )
    # A weight that belongs to a tied embedding, say, is needed exactly in any case.
    if store not in _shards and unit.ranks is not None and isinstance(module, Float8Layer):
        split = Split(weight.shape, shape, unit.ranks)
        if split.corner is not None:
            _shards[store] = Shard(Cast.parse(store.spec.cast), split, weight.device)
    return _shards.get(store)


def shard_usage(store: Cached) -> tuple[Reuse, int]:
    """For `summary`: how often gathers reused this store's codes, and how many bytes those take."""
    shard = _shards.get(store)
    return (Reuse(), 0) if shard is None else (shard.reuse(), shard.nbytes)


def pre_all_gather(
    weight: Float8Weight,
    mesh: DeviceMesh,
    shape: torch.Size,
    module: nn.Module,
    policy: MixedPrecisionPolicy,
) -> tuple[tuple[Tensor, ...], _Gather | None]:
    """This rank's tensors for FSDP2's all-gather, each of the padded shard's shape."""
    unit = unit_of(module)
    shard = _shard(unit, module, weight, shape)
    store, local, dtype = weight.store, weight.read(), policy.param_dtype or weight.dtype
    if shard is None:
        if unit.ranks is None:
            return (local.to(dtype),), None
        return (Split(weight.shape, shape, unit.ranks).padded(local, dtype),), None
    assert isinstance(store, Cached)
    assert isinstance(module, Float8Layer)
    if not (shard.is_settled or (is_in_backward() and shard.scales)):
        agree([(shard, store, local)])
    shard.use()

    history = _histories.setdefault(module, _GatherHistory())
    gather = _Gather(shard, local, dtype, unit, history)
    gather.is_copy = unit.is_offloaded and not any(store is s for s in _stores(module))
    own = block_of(shard.cast, store.spec.transposed != gather.in_backward)
    blocks = list(dict.fromkeys([own, *shard.codes]))
    history.carried_count = history.carried_count or (
        2 if unit.always_needs_both and mesh.size() > 1 else 1
    )
    gather.carried = blocks[: history.carried_count]
    if unit.needs_both(gather.in_backward, not all(w.requires_grad for w in module.weights())):
        for block in blocks[history.carried_count :]:
            gather.start(block)
    if gather.in_backward in history.exact_in:
        gather.start(None)
    return tuple(shard.codes[block] for block in gather.carried), gather


def post_all_gather(
    outputs: tuple[Tensor, ...], gather: _Gather | None, dtype: torch.dtype, out: Tensor | None
) -> tuple[Tensor, list[Tensor]] | None:
    """The unsharded weight and the memory to free with it; or, given `out`, fills that again."""
    if gather is None:
        return (outputs[0], []) if out is None else None
    if out is not None:
        weight: Any = local_part(out)
        weight.source.receive(gather, outputs)
        return None
    source, shard = _Unsharded(), gather.shard
    source.receive(gather, outputs)
    gather.unit.gathered.append(source)
    weight = GatheredWeight.of(source, shard.cast.text, shard.split.shape, dtype, outputs[0].device)
    return weight, source.owned


def plan_gathers(model: nn.Module, gathers_all: bool) -> None:
    """Makes each forward pass of `model` start with one agreement on all its weights' scales."""
    for unit in units_in(model):
        unit.gathers_all = gathers_all
    for root in _outermost(model):
        if not has_hook(root, _settle):
            root.register_forward_pre_hook(_settle, prepend=True)
            root.register_forward_hook(_unsettle, always_call=True)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, FSDPModule):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _stores(layer: nn.Module) -> Iterator[object]:
    for parameter in layer.parameters():
        yield getattr(local_part(parameter), "store", None)


@never_compiled
def _settle(model: nn.Module, *_: object) -> None:
    """Agrees on all scales. Ranks list the same weights, even if FSDP2 replaced some stores."""
    finish_setup(model)
    known = [
        (shard, weight.store, weight.read())
        for unit in units_in(model)
        if unit.is_sharded and not unit.is_offloaded
        for module, weight, shape in unit.weights()
        if (shard := _shard(unit, module, weight, shape)) and isinstance(weight.store, Cached)
    ]
    agree(known)
    _settled[model] = [shard for shard, _, _ in known]
    for shard in _settled[model]:
        shard.is_settled = True


@never_compiled
def _unsettle(model: nn.Module, *_: object) -> None:
    for shard in _settled.pop(model, ()):
        shard.is_settled = False
