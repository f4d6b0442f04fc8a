"""The benchmark's measure of memory, and that its contenders do the same work."""

import pytest
import torch

from ottava.tools.bench.case import Options, Shape
from ottava.tools.bench.memory import weigh
from ottava.tools.bench.suites import fused, step
from reference import error

MEGABYTE = 2**20


def test_peak_memory_is_what_is_held_plus_the_jobs_own(device):
    def allocate(megabytes):
        return torch.empty(megabytes * MEGABYTE, dtype=torch.uint8, device=device)

    def contender():
        allocate(16)  # gone before the job runs
        held = allocate(1)
        return lambda: [held, allocate(4).numel(), allocate(2)]

    others = allocate(8)
    assert weigh(contender, device)[1] == 5 * MEGABYTE < others.numel()


def test_fused_contenders_give_the_same_gradients(device):
    options = Options(device, torch.bfloat16, ("rowwise",), quick=True)
    for case in fused.cases(Shape((64, 64, 96)), options):
        results = []
        for name in ("ottava", "bf16"):
            torch.manual_seed(0)
            results.append(case.contenders[name]()())
        for ours, theirs in zip(*results, strict=True):
            assert 0.01 < error(ours, theirs) < 0.09


def test_every_step_contender_learns_alike(device):
    pytest.importorskip("transformers")
    pytest.importorskip("torchao")
    options = Options(device, torch.bfloat16, ("tensorwise",), quick=True)
    (case,) = step.cases(Shape((32, 64, 64, 1)), options)
    gains = []
    for name in ("ottava", "bf16", "torchao", "mixed"):
        job = case.contenders[name]()
        losses = [float(job()) for _ in range(6)]
        gains.append(losses[0] - losses[-1])
    assert min(gains) > 0.7 * max(gains) > 0
