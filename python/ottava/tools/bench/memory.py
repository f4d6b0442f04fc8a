"""The most memory that a contender holds at once: weights, state, activations and scratch."""

import gc
import os
from itertools import accumulate

import torch
from torch.autograd import profiler

from ottava.tools.bench.case import Contender, Job

_LAST_RUN = "ottava.bench: the run that counts"


def weigh(contender: Contender, device: torch.device) -> tuple[Job, int]:
    """Prepare a contender; return its job, and its tensors' peak bytes once that is warm."""
    gc.freeze()  # Or what others left behind could be freed on this one's account.
    try:
        return (
            _weigh_on_cuda(contender, device) if device.type == "cuda" else _weigh_on_cpu(contender)
        )
    finally:
        gc.unfreeze()


def _weigh_on_cuda(contender: Contender, device: torch.device) -> tuple[Job, int]:
    others = torch.cuda.memory_allocated(device)
    job = _warm(contender)
    torch.cuda.reset_peak_memory_stats(device)
    job()
    return job, torch.cuda.max_memory_allocated(device) - others


def _weigh_on_cpu(contender: Contender) -> tuple[Job, int]:
    # The CPU's allocator keeps no totals, but tells the profiler of each block.
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # Or it reports the lack of a GPU as an error.
    with profiler.profile(profile_memory=True) as profile:
        job = _warm(contender)
        with profiler.record_function(_LAST_RUN):
            job()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == _LAST_RUN)
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda change: change[0])
    held = sum(size for time, size in changes if time < start)
    return job, max(accumulate((size for time, size in changes if time >= start), initial=held))


def _warm(contender: Contender) -> Job:
    job = contender()
    job()
    gc.collect()
    return job
