"""Where a job's time goes: to which kernels on a GPU, and to which operators on the CPU."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch.profiler import ProfilerActivity, profile

from ottava.tools.bench.case import Job

CALLS = 3

# cuBLAS's and CUTLASS's kernels, and torch's operators.
_PRODUCT = re.compile(r"nvjet|gemm|cutlass::device_kernel|^aten::(add|_scaled_)?mm$", re.IGNORECASE)
_NOISE = re.compile(
    r"^void |\(anonymous namespace\)::|ottava::(cuda::|optim::|fused::)?|at::native::"
)


def kernel_seconds(job: Job, device: torch.device) -> dict[str, float]:
    """Return the seconds that one call spends in each kernel, the longest first."""
    cuda = device.type == "cuda"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as run:
            for _ in range(CALLS):
                job()
            torch.get_device_module(device).synchronize(device)
    microseconds: Counter[str] = Counter()
    for event in run.key_averages():
        name = _NOISE.sub("", event.key).partition("(")[0] if cuda else event.key
        microseconds[name] += event.self_device_time_total if cuda else event.self_cpu_time_total
    return {name: time / CALLS / 1e6 for name, time in microseconds.most_common() if time > 0}


def outside_products(kernels: Mapping[str, float]) -> float:
    """Return the seconds of the kernels that are no matrix product."""
    return sum(seconds for name, seconds in kernels.items() if not _PRODUCT.search(name))
