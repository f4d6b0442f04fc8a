"""Meshes, models and a count of the bytes that ranks exchange."""

import copy
import itertools
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reference import assert_identical, error


@cache
def mesh_of(device, *shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def own(tensor, dim=0, mesh=None):
    """This rank's part."""
    group = mesh.get_group() if mesh else dist.group.WORLD
    return tensor.chunk(group.size(), dim)[group.rank()]


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_within(actual, expected, tolerance):
    found = error(full(actual), expected)
    assert found <= tolerance, f"relative error {found:.3g} is over {tolerance}"


def assert_replicated(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert_identical(tensor.detach(), first)


def mlp(device, *sizes, bias=True):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, bias, device=device), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def twins(model):
    return model, copy.deepcopy(model)


def batch(step, device, *shape):
    """The same input and target on every rank."""
    x = torch.randn(*shape, generator=torch.Generator().manual_seed(step)).to(device)
    return x, x.roll(1, -1).sin()


class Traffic(TorchDispatchMode):
    """Records each collective as (name, dtype, bytes of the whole message or gathered result)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func.namespace in ("c10d", "_c10d_functional"):
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            name = func.__name__.replace("_", "")
            if tensors and not name.startswith(("wait", "wrap", "recv")):
                largest = max(tensors, key=lambda t: t.nbytes)
                self.calls.append((name, largest.dtype, largest.nbytes))
        return result

    def of(self, kind):
        return [call for call in self.calls if kind in call[0]]

    def bytes(self, kind=""):
        return sum(size for _, _, size in self.of(kind))


def train_step(model, optimizer, x, target):
    dtype = next(model.parameters()).dtype
    loss = (model(x.to(dtype)).float() - target).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
