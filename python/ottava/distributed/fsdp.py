"""FSDP2 gathers cached weights in FP8.

Each pass gathers the layouts that its unit may need. If a recomputation turns out to need the other
one, the whole unit fetches that at once, and from then on it travels with the prefetch. So do a
weight's exact values once code has read them. Such a fetch starts only if every rank asks for it.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from ottava._autograd import is_in_backward
from ottava._dtensor import local_part
from ottava.distributed.gathered import GatheredWeight
from ottava.distributed.rendezvous import Rendezvous
from ottava.distributed.shards import Shard, Split, agree, form_of
from ottava.distributed.units import Unit, finish_setup, unit_of, units_in
from ottava.layer import Float8Layer
from ottava.recipe import Block, Cast
from ottava.weights import Float8Weight
from ottava.weights.cached import Cached

Form = Block | None  # None stands for the exact values


@dataclass
class _Habits:
    """What is known of a layer from its earlier gathers."""

    exact_in: set[bool] = field(default_factory=set)  # the passes that read its values
    payloads: int = 0  # FSDP2 sizes its buffers once


_habits: "weakref.WeakKeyDictionary[nn.Module, _Habits]" = weakref.WeakKeyDictionary()
_shards: "weakref.WeakKeyDictionary[Cached, Shard]" = weakref.WeakKeyDictionary()
_settled: "weakref.WeakKeyDictionary[nn.Module, list[Shard]]" = weakref.WeakKeyDictionary()
_started: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()

_READ_WAIT = 60.0  # seconds; a lone read is a common mistake, and must not look like a hang

_LONE_READ = (
    "FSDP2 gathered this weight in FP8, so its values take another all-gather, and the other ranks "
    "did not read it at this point. Read it on every rank, in the same order, or convert with "
    'weights="plain"'
)
_LONE_LAYOUT = (
    "this pass needs a weight's other FP8 layout, and the other ranks did not ask for it at this "
    'point. If ranks recompute different layers, call ottava.distributed.attach with gather="all"'
)


class _Gather:
    """One gather of one weight: the forms in FSDP2's collective, and any others beside it."""

    def __init__(
        self, shard: Shard, local: Tensor, dtype: torch.dtype, unit: Unit, habits: _Habits
    ) -> None:
        self.shard, self.dtype, self.unit, self.habits = shard, dtype, unit, habits
        self.in_backward = is_in_backward()
        self.scales = shard.scales
        self.carried: list[Block] = []
        self.beside: dict[Form, tuple[Tensor, Any]] = {}
        self.local = local
        self.is_copy = False  # of an offloaded shard, whose device memory must go again
        # The group's ranks start their gathers in one order, so a count names this among them.
        group = shard.split.group
        _started[group] = _started.get(group, 0) + 1
        self.ranks = Rendezvous(group, local.device, str(_started[group]))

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
        gather = self._gather
        if form is None and form not in self._forms:
            if not gather.ranks.all_ask("values", _READ_WAIT):
                raise RuntimeError(_LONE_READ)
            gather.habits.exact_in.add(gather.in_backward)
            self._fetch([None])
        elif form not in self._forms:
            if not gather.unit.gathered[0]._gather.ranks.all_ask("layouts"):
                raise RuntimeError(_LONE_LAYOUT)
            # In one order, whichever of the unit's layers a rank runs first.
            gather.unit.wants_both.add(gather.in_backward)
            for weight in gather.unit.gathered:
                weight._fetch(weight._gather.shard.codes)
        return self._forms[form]

    def _fetch(self, forms: Iterable[Form]) -> None:
        for form in forms:
            if form not in self._forms:
                self._gather.start(form)
                self._keep(form)

    def _keep(self, form: Form) -> None:
        self.owned.append(self._gather.finish(form))
        self._forms[form] = self._gather.shard.split.unpadded(self.owned[-1])


def _used_here(tensor: Tensor) -> Tensor:
    """FSDP2 prepares a gather on a stream of its own, whose allocator must wait for this one."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream())
    return tensor


def _shard(unit: Unit, module: nn.Module, weight: Float8Weight, shape: torch.Size) -> Shard | None:
    """None for a weight that is not gathered in FP8."""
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
            _shards[store] = Shard(Cast.parse(store.layout.cast), split, weight.device)
    return _shards.get(store)


def shard_of(store: Cached) -> Shard | None:
    """The FP8 forms that FSDP2 has gathered from this store, if any."""
    return _shards.get(store)


def pre_all_gather(
    weight: Float8Weight, mesh: DeviceMesh, shape: torch.Size, module: nn.Module, policy: Any
) -> tuple[tuple[Tensor, ...], _Gather | None]:
    """This rank's payloads, each of the padded shard's shape."""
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

    habits = _habits.setdefault(module, _Habits())
    gather = _Gather(shard, local, dtype, unit, habits)
    gather.is_copy = unit.is_offloaded and not any(store is s for s in _stores(module))
    own = form_of(shard.cast, store.layout.transposed != gather.in_backward)
    forms: list[Block] = list(dict.fromkeys([own, *shard.codes]))
    habits.payloads = habits.payloads or (2 if unit.always_needs_both and mesh.size() > 1 else 1)
    gather.carried = forms[: habits.payloads]
    if unit.needs_both(gather.in_backward, not all(w.requires_grad for w in module.weights())):
        for form in forms[habits.payloads :]:
            gather.start(form)
    if gather.in_backward in habits.exact_in:
        gather.start(None)
    return tuple(shard.codes[form] for form in gather.carried), gather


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
        if _settle not in root._forward_pre_hooks.values():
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
        yield getattr(getattr(parameter, "_local_tensor", None), "store", None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _settle(model: nn.Module, *_: object) -> None:
    """Every rank lists the same weights, also if FSDP2 has replaced only some ranks' stores."""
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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _unsettle(model: nn.Module, *_: object) -> None:
    for shard in _settled.pop(model, ()):
        shard.is_settled = False
