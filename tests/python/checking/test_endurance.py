import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ottava
from ottava.fused import GatedMLP
from ottava.optim import AdamW
from ottava.weights.modes import MODES
from reference import assert_identical

SETUPS = [("delayed", "plain", "fp16"), *(("mxfp8", mode, None) for mode in MODES[1:])]


class Run:
    def __init__(self, recipe, weights, grads, device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), GatedMLP(32, 48, norm=nn.RMSNorm(32)))
        self.model = ottava.convert(model.to(device), recipe, weights=weights)
        self.optimizer = AdamW(model.parameters(), grads=grads, max_grad_norm=1.0)
        self.generator = torch.Generator().manual_seed(1)
        self.device = device

    def train(self, steps):
        for step in range(steps):
            x = torch.randn(1 + step % 50, 32, generator=self.generator).to(self.device)
            (self.model(x) - x.flip(1)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def memory_in_use(device):
    """Bytes from malloc, which serves tensors and the core; Python's blocks; the GPU's bytes."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counts = mallinfo().counts
    mapped, allocated = counts[4], counts[7]
    on_gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return torch.tensor([mapped + allocated, sys.getallocatedblocks(), on_gpu])


@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup[1])
def test_2000_steps_take_no_more_memory(setup, device):
    run = Run(*setup, device)
    run.train(200)
    before = memory_in_use(device)
    run.train(2000)
    heap, blocks, on_gpu = (memory_in_use(device) - before).tolist()
    # The smallest leak in each step would be 32 bytes of heap, or one block. Python's own
    # caches take some hundreds of blocks as they fill.
    assert heap < 2000 * 32
    assert blocks < 2000 * 3 // 4
    assert on_gpu <= 0


def test_a_long_check_takes_no_more_memory(device):
    run = Run("rowwise", "packed", None, device)
    with ottava.check(run.model):
        run.train(200)
        before = memory_in_use(device)
        run.train(1000)
        heap, _, on_gpu = (memory_in_use(device) - before).tolist()
    assert heap < 1000 * 32
    assert on_gpu <= 0


def test_threads_train_their_models_as_each_does_alone(device):
    alone, together = ([Run(*setup, device) for setup in (*SETUPS, SETUPS[0])] for _ in range(2))
    for run in alone:
        run.train(100)
    start = threading.Barrier(len(together), timeout=60)

    def train(run):
        start.wait()
        run.train(100)

    with ThreadPoolExecutor(len(together)) as pool:
        list(pool.map(train, together))
    assert_identical([run.weights() for run in together], [run.weights() for run in alone])
