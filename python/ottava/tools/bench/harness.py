"""Times the contenders in turn, so that a drifting clock or a busy neighbour hits all alike."""

import gc
import logging
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from ottava.tools.bench.case import Case, Job, Options, Unavailable
from ottava.tools.bench.kernels import kernel_seconds
from ottava.tools.bench.memory import weigh

# A quicker job repeats within a sample, to hide the timer's cost and a GPU's idle start.
SAMPLE_SECONDS = {"cpu": 0.004, "cuda": 0.02}
LARGEST_COPY = 2**29  # Far past any cache, so longer copies take proportionally longer.


@dataclass
class Measurement:
    """Median seconds for each contender that ran, and the reason for each that did not."""

    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    kernels: dict[str, dict[str, float]] = field(default_factory=dict)  # With `profile`.
    missing: dict[str, str] = field(default_factory=dict)
    failed: bool = False  # One of our own contenders raised.
    floor_seconds: float = 0.0
    products_seconds: float = 0.0  # The part of the floor that is no copy.
    copy_bytes_per_second: float = 0.0


def time_calls(job: Job, calls: int, device: torch.device) -> float:
    """Return the seconds that one call takes, including the device's work."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        job()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def interleave(jobs: Mapping[str, Job], options: Options) -> dict[str, float]:
    """Return each job's median time over rounds in which every job takes one turn."""
    least_rounds, budget = (3, 0.05) if options.quick else (7, 1.0)
    calls = {
        name: math.ceil(SAMPLE_SECONDS[options.device.type] / time_calls(job, 2, options.device))
        for name, job in jobs.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + budget
    rounds = 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        # Alternating the order shares out the cost of following a job that empties the caches.
        for name in reversed(calls) if rounds % 2 else calls:
            samples[name].append(time_calls(jobs[name], calls[name], options.device))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(case: Case, options: Options, skip: Sequence[str] = ()) -> Measurement:
    """Time the case and its floor, leaving out contenders whose names match a glob in `skip`."""
    result = Measurement()
    if options.device.type == "cuda":
        gc.collect()  # The last case's models must make room.
    jobs: dict[str, Job] = {}
    for name, contender in case.contenders.items():
        if any(fnmatchcase(name, pattern) for pattern in skip):
            result.missing[name] = "skipped"
            continue
        ours = name.startswith("ottava")
        # A peer that fails to compile logs pages, where the table's footnote is enough.
        logging.disable(logging.NOTSET if ours else logging.CRITICAL)
        try:
            if case.weigh:
                job, result.peak_bytes[name] = weigh(contender, options.device)
            else:
                job = contender()
                job()
            jobs[name] = job
        except Exception as error:  # Peers fail in every way, and the other rows still matter.
            result.missing[name] = explain(error)
            result.failed |= ours and not isinstance(error, Unavailable)
        finally:
            logging.disable(logging.NOTSET)

    size = min(max(case.bytes_moved // 2, 1), LARGEST_COPY)
    source = torch.ones(size, dtype=torch.uint8, device=options.device)
    target = torch.zeros_like(source)
    floor: dict[str, Job] = {"bare copy": lambda: target.copy_(source)}
    if case.products:
        floor["bare products"] = case.products()

    seconds = interleave(jobs | floor, options)
    result.seconds = {name: seconds[name] for name in jobs}
    result.copy_bytes_per_second = 2 * size / seconds["bare copy"]
    result.products_seconds = seconds.get("bare products", 0.0)
    result.floor_seconds = case.bytes_moved / result.copy_bytes_per_second + result.products_seconds
    if options.profile:
        result.kernels = {name: kernel_seconds(job, options.device) for name, job in jobs.items()}
    if any("compiled" in name for name in jobs):
        torch.compiler.reset()  # Or later cases would reach the limit on recompilations.
    return result


def explain(error: Exception) -> str:
    """Say in one line why a contender did not run."""
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{str(error.name).partition('.')[0]} is not installed"
    first_line = str(error).strip().partition("\n")[0]
    return f"cannot run: {type(error).__name__}: {first_line[:300]}"
