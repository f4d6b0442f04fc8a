"""FSDP2 gathers cached weights in FP8.

Each pass gathers the forms that its layer is known to need. One that it turns out to need as
well, because of recomputation or because it was not resharded, is fetched at once and from then on
travels with the prefetch.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ottava.distributed.gathered import GatheredWeight
from ottava.distributed.shards import Shard, Split, agree, form_of
from ottava.layer import Float8Layer
from ottava.recipe import Block, Cast
from ottava.weights import Float8Weight
from ottava.weights.cached import Cached

Form = Block | None  # None stands for the exact values


@dataclass
class _Habits:
    """What a layer asked for after a gather in forward (False) and in backward (True)."""

    needs: dict[bool, dict[Form, None]] = field(default_factory=lambda: {False: {}, True: {}})
    gathers_all: bool = False
    payloads: int = 0  # FSDP2 sizes its buffers once


_habits: "weakref.WeakKeyDictionary[nn.Module, _Habits]" = weakref.WeakKeyDictionary()
_shards: "weakref.WeakKeyDictionary[Cached, Shard]" = weakref.WeakKeyDictionary()
_settled: "weakref.WeakKeyDictionary[nn.Module, list[Shard]]" = weakref.WeakKeyDictionary()


class _Gather:
    """One gather of one weight: the forms in FSDP2's collective, and any others beside it."""

    def __init__(
        self, shard: Shard, local: Tensor, dtype: torch.dtype, needs: dict[Form, None]
    ) -> None:
        self.shard, self.dtype, self.needs = shard, dtype, needs
        self.scales = shard.scales
        self.carried: list[Block] = []
        self.beside: dict[Form, tuple[Tensor, Any]] = {}
        self.local = local
        self.is_copy = False  # of an offloaded shard, whose device memory must go again

    def start(self, form: Form) -> None:
        split = self.shard.split
        chunk = split.padded(self.local, self.dtype) if form is None else self.shard.codes[form]
        chunks = chunk.new_empty(split.group.size(), *split.chunk)
        work = dist.all_gather_into_tensor(
            chunks.view(-1), chunk.view(-1), split.group, async_op=True
        )
        self.beside[form] = chunks, work

    def finish(self, form: Form) -> Tensor:
        chunks, work = self.beside.pop(form)
        work.wait()
        return _used_here(chunks).movedim(0, self.shard.split.axis).contiguous()


class _Unsharded:
    """What has been gathered of a weight since FSDP2 last freed it."""

    def __init__(self) -> None:
        self.owned: list[Tensor] = []  # FSDP2 keeps this list, and frees what it finds there

    def receive(self, gather: _Gather, outputs: tuple[Tensor, ...]) -> None:
        self._gather = gather
        self.owned.clear()
        self._forms: dict[Form, Tensor] = {
            form: gather.shard.split.unpadded(output)
            for form, output in zip(gather.carried, outputs, strict=True)
        }
        if gather.is_copy:
            self.owned += [gather.local, *gather.shard.codes.values()]
        for tensor in (*self.owned, *gather.scales.values()):
            _used_here(tensor)
        for form in list(gather.beside):
            self._keep(form)

    def operand(self, transposed: bool) -> tuple[Tensor, Tensor]:
        form = form_of(self._gather.shard.cast, transposed)
        codes, scales = self._matrix(form), self._gather.scales[form]
        return (codes.t(), scales.t()) if transposed else (codes, scales)

    def values(self) -> Tensor:
        return self._matrix(None).view(self._gather.shard.split.shape)

    def _matrix(self, form: Form) -> Tensor:
        carried = self._forms[self._gather.carried[0]]
        if carried.numel() and not carried.untyped_storage().nbytes():
            raise RuntimeError("FSDP2 has freed this gathered weight: unshard() its module first")
        if form not in self._forms:
            self._gather.needs[form] = None
            self._gather.start(form)
            self._keep(form)
        return self._forms[form]

    def _keep(self, form: Form) -> None:
        self.owned.append(self._gather.finish(form))
        self._forms[form] = self._gather.shard.split.unpadded(self.owned[-1])


def _used_here(tensor: Tensor) -> Tensor:
    """FSDP2 prepares a gather on a stream of its own, whose allocator must wait for this one."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream())
    return tensor


def pre_all_gather(
    weight: Float8Weight, mesh: DeviceMesh, shape: torch.Size, module: nn.Module, policy: Any
) -> tuple[tuple[Tensor, ...], _Gather | None]:
    """This rank's payloads, each of the padded shard's shape."""
    store = weight.store
    if not isinstance(store, Cached):
        raise RuntimeError(
            f'FSDP2 cannot shard a {store.mode} weight: convert with weights="cached", whose '
            "shards it gathers in FP8"
        )
    local, dtype = weight.read(), policy.param_dtype or weight.dtype
    if store not in _shards:
        split = Split(weight.shape, shape, mesh.get_group())
        # A weight that belongs to a tied embedding, say, is needed exactly in any case.
        if not isinstance(module, Float8Layer) or split.corner is None:
            return (split.padded(local, dtype),), None
        _shards[store] = Shard(Cast.parse(store.layout.cast), split, weight.device)
    shard = _shards[store]
    in_backward = torch._C._current_graph_task_id() != -1
    if not (shard.is_settled or (in_backward and shard.scales)):
        agree([(shard, store, local)])

    habits = _habits.setdefault(module, _Habits())
    gather = _Gather(shard, local, dtype, habits.needs[in_backward])
    gather.is_copy = all(store is not held for held, _ in _cached_shards(module))
    own = form_of(shard.cast, store.layout.transposed != in_backward)
    habits.payloads = habits.payloads or (2 if habits.gathers_all and mesh.size() > 1 else 1)
    gather.carried = list(dict.fromkeys([own, *shard.codes]))[: habits.payloads]
    for form in dict.fromkeys([*gather.needs, *(shard.codes if habits.gathers_all else ())]):
        if form not in gather.carried:
            gather.start(form)
    return tuple(shard.codes[form] for form in gather.carried), gather


def post_all_gather(
    outputs: tuple[Tensor, ...], gather: _Gather | None, dtype: torch.dtype, out: Tensor | None
) -> tuple[Tensor, list[Tensor]] | None:
    """The unsharded weight and the memory to free with it; or, given `out`, fills that again."""
    if gather is None:
        return (outputs[0], []) if out is None else None
    if out is not None:
        weight: Any = out._local_tensor if isinstance(out, DTensor) else out
        weight.source.receive(gather, outputs)
        return None
    source, shard = _Unsharded(), gather.shard
    source.receive(gather, outputs)
    weight = GatheredWeight.of(source, shard.cast.text, shard.split.shape, dtype, outputs[0].device)
    return weight, source.owned


def plan_gathers(model: nn.Module, gathers_all: bool) -> None:
    """Makes each forward pass of `model` start with one agreement on all its weights' scales."""
    for layer in model.modules():
        if isinstance(layer, Float8Layer):
            _habits.setdefault(layer, _Habits()).gathers_all = gathers_all
    for root in _outermost(model):
        if _settle not in root._forward_pre_hooks.values():
            root.register_forward_pre_hook(_settle, prepend=True)
            root.register_forward_hook(_unsettle, always_call=True)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, FSDPModule):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _cached_shards(model: nn.Module) -> Iterator[tuple[Cached, Float8Weight]]:
    for parameter in model.parameters():
        local = parameter._local_tensor if isinstance(parameter, DTensor) else None
        if isinstance(local, Float8Weight) and isinstance(local.store, Cached):
            yield local.store, local


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _settle(model: nn.Module, *_: object) -> None:
    """A shard is known from its first gather on, which agrees for itself."""
    known = [(_shards[s], s, local.read()) for s, local in _cached_shards(model) if s in _shards]
    agree(known)
    _settled[model] = [shard for shard, _, _ in known]
    for shard in _settled[model]:
        shard.is_settled = True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _unsettle(model: nn.Module, *_: object) -> None:
    for shard in _settled.pop(model, ()):
        shard.is_settled = False
