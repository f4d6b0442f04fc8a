"""Runs a test on every rank of a pool of real processes, which later tests reuse."""

import atexit
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TIME_OUT = 200  # seconds

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "ottava.distributed.attachment",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
    ]
)
_pools = {}


def _serve(connection, rank, size, device, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=TIME_OUT),
    )
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = connection.recv()
            torch.manual_seed(0)
            try:
                inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
                connection.send(None)
            except BaseException:
                connection.send(traceback.format_exc())


class Pool:
    def __init__(self, size, device):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = theirs, rank, size, device.type, f"{self.folder.name}/store"
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()
        atexit.register(self.close)

    def run(self, function, arguments):
        """What went wrong first, or None."""
        file = Path(inspect.getfile(inspect.unwrap(function)))
        module = f"{file.parent.name}.{file.stem}"
        for connection in self.connections:
            connection.send((module, function.__name__, arguments))
        running, deadline = list(self.connections), time.monotonic() + TIME_OUT
        while running:
            ready = wait(running, max(deadline - time.monotonic(), 0))
            if not ready:
                return f"{len(running)} ranks did not finish in {TIME_OUT} s"
            for connection in ready:
                running.remove(connection)
                try:
                    failure = connection.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    return f"rank {self.connections.index(connection)}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def attempt(size, function, /, **arguments):
    """Calls function(**arguments) on `size` ranks. Returns the first failure, or None."""
    device = arguments["device"]
    if device.type == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    if (size, device) not in _pools:
        _pools[size, device] = Pool(size, device)
    failure = "interrupted"
    try:
        failure = _pools[size, device].run(function, arguments)
    finally:
        if failure:  # other ranks may be stuck in a collective
            _pools.pop((size, device)).close()
    return failure


def run(size, function, /, **arguments):
    if failure := attempt(size, function, **arguments):
        pytest.fail(failure, pytrace=False)


def on_ranks(size):
    """Makes the body of a test, which takes `device`, run on each of `size` ranks."""

    def decorate(test):
        @functools.wraps(test)
        def from_pytest(**arguments):
            run(size, test, **arguments)

        return from_pytest

    return decorate
