"""What ottava._torch takes for granted of torch.distributed's private APIs."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from distributed.ranks import on_ranks
from distributed.support import mesh_of
from ottava._torch import dispatch, dtensor, fsdp, optimizers, patches, process_groups, styles
from ottava._torch.dcp import StorageInfo


@on_ranks(2)
def test_local_parts(device):
    rank, whole = dist.get_rank(), torch.arange(3.0, device=device)
    tensor = distribute_tensor(whole, mesh_of(device), [Shard(0)])
    assert dtensor.is_dtensor_type(type(tensor))
    assert not dtensor.is_dtensor_type(torch.Tensor)
    assert dtensor.window(tensor) == ((2 - rank,), (2 * rank,))
    local = dtensor.local_part(tensor)
    assert torch.equal(dtensor.with_local_part(tensor, -local).full_tensor(), -whole)
    dtensor.set_local_part(tensor, 2 * local)
    assert torch.equal(tensor.full_tensor(), 2 * whole)


@on_ranks(2)
def test_process_groups(device):
    class Awaiting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert dispatch.written_tensors(func, args, {})[0] is x
            return dispatch.awaited(func(*args, **kwargs or {}))

    group, x = dist.group.WORLD, torch.ones(1, device=device)
    backend = process_groups.Backend(group, device)
    count = backend.operation_count()
    with Awaiting():
        dist.all_reduce(x, async_op=True)
    assert (x.item(), backend.operation_count()) == (2, count + 1)
    assert backend.timeout_seconds() > 1
    assert process_groups.reachable(torch.ones(1), group).device.type in ("cpu", device.type)


@on_ranks(2)
def test_wrappers_of_models_and_optimizers(device):
    def hook(state, bucket):
        raise NotImplementedError

    model = DistributedDataParallel(nn.Linear(2, 2, device=device))
    assert not process_groups.has_comm_hook(model, hook)
    model.register_comm_hook(None, hook)
    assert process_groups.has_comm_hook(model, hook)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    assert type(optimizers.inner_optimizer(zero)) is torch.optim.SGD


@on_ranks(2)
def test_fsdps_parameter_groups(device):
    layer, during = nn.Linear(4, 6, bias=False, device=device), []
    fully_shard(layer, mesh=mesh_of(device), reshard_after_forward=True)
    fsdp.finish_setup(layer)
    assert layer in fsdp.all_sharded_modules()
    (group,) = map(fsdp.ParameterGroup, fsdp.groups_of([layer, layer]))
    ((module, local, shape),) = group.shards()
    assert (module, local.shape, shape, group.ranks.size()) == (layer, (3, 4), (6, 4), 2)
    assert (group.is_offloaded, group.reshards_in_part, group.reshards_after_forward) == (
        False,
        False,
        True,
    )

    layer.register_forward_hook(
        lambda *_: during.append((group.is_sharded, group.is_between_passes)), prepend=True
    )
    layer(torch.ones(1, 4, device=device)).sum().backward()
    assert (during, group.is_sharded, group.is_between_passes) == ([(False, False)], True, True)
    assert (group.reduces_gradients, group.reshards_after_backward) == (True, True)
    layer.set_requires_gradient_sync(False)
    layer.set_reshard_after_backward(False)
    assert (group.reduces_gradients, group.reshards_after_backward) == (False, False)


@on_ranks(2)
def test_the_styles_call_what_is_overridden(device):
    calls = []

    class Columns(styles.ColwiseStyle):
        gathers_own_input = staticmethod(lambda module: calls.append("input") or False)

    class Rows(styles.RowwiseStyle):
        before_split = staticmethod(lambda module: calls.append("split"))

    def recording(split):
        return lambda *arguments: calls.append("wrapped") or split(*arguments)

    patches.wrap_splitting(
        SimpleNamespace(ColwiseParallel=Columns, RowwiseParallel=Rows), recording
    )
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    parallel.parallelize_module(model, mesh_of(device), {"0": Columns(), "1": Rows()})
    assert model(torch.ones(1, 4, device=device)).shape == (1, 4)
    assert calls == ["wrapped", "wrapped", "split", "input"]


@on_ranks(2)
def test_broadcasting_a_state_dict_calls_what_is_wrapped(device):
    layer, calls = nn.Linear(2, 2, device=device), []
    original = state_dict._broadcast_state_dict

    def recording(broadcast):
        def send(full, local, *others, **keywords):
            calls.append((sorted(full), sorted(local)))
            broadcast(full, local, *others, **keywords)

        return send

    full = {k: v.cpu() for k, v in layer.state_dict().items() if dist.get_rank() == 0}
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    patches.wrap_broadcast(state_dict, recording)
    try:
        state_dict.set_model_state_dict(layer, full, options=options)
    finally:
        state_dict._broadcast_state_dict = original
    assert calls == [(sorted(full), ["bias", "weight"])]


def test_where_a_checkpoints_pieces_lie(tmp_path):
    dcp.save({"x": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    (info,) = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    file = tmp_path / info.relative_path
    assert info == StorageInfo(file.name, 0, file.stat().st_size)
