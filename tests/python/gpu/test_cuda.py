"""What only a GPU has: streams, graphs, and tensors past 32-bit indices."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import ottava
from ottava.fused import GatedMLP
from ottava.weights import MODES
from reference import assert_identical

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SOME_MILLISECONDS = 50_000_000  # in clock cycles


class Run:
    """A small model with each kind of block, and its optimizer. All runs start alike."""

    def __init__(self, recipe, weights, device="cuda"):
        torch.manual_seed(0)
        block = GatedMLP(128, 256, norm=nn.RMSNorm(128, 1e-5), recipe=recipe)
        model = nn.Sequential(nn.Linear(144, 128), block, nn.Linear(128, 50))
        self.model = ottava.convert(model.to(device, torch.bfloat16), recipe, weights=weights)
        self.optimizer = ottava.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
        self.batches = torch.randn(6, 40, 144, device=device, dtype=torch.bfloat16)

    def step(self, batch):
        loss = self.model(batch).float().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def assert_equals_a_plain_run(self, losses, recipe, weights):
        plain = Run(recipe, weights, self.batches.device)
        expected = [plain.step(batch) for batch in plain.batches]
        assert expected[-1] < expected[0]
        assert_identical(losses, expected)
        assert_identical(self.model.state_dict(), plain.model.state_dict())


@contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.synchronize()


@pytest.mark.parametrize("weights", MODES)
def test_steps_on_a_side_stream(recipe, weights):
    run = Run(recipe, weights)
    late = torch.zeros_like(run.batches[0])
    losses = []
    with side_stream():
        for batch in run.batches:
            # Work that went to another stream would not wait, and would read the last batch.
            torch.cuda._sleep(SOME_MILLISECONDS)
            losses.append(run.step(late.copy_(batch)))
    run.assert_equals_a_plain_run(losses, recipe, weights)


@pytest.mark.parametrize("weights", MODES)
def test_a_whole_step_in_a_graph(recipe, weights):
    run = Run(recipe, weights)
    with side_stream():
        losses = [run.step(run.batches[0])]
    static = torch.zeros_like(run.batches[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run.step(static)
    for batch in run.batches[1:-1]:
        static.copy_(batch)
        graph.replay()
        losses.append(loss.clone())
    losses.append(run.step(run.batches[-1]))  # An eager step must see what the replays wrote.
    run.assert_equals_a_plain_run(losses, recipe, weights)


@pytest.mark.parametrize("weights", MODES)
def test_a_step_never_waits_for_the_gpu(recipe, weights):
    run = Run(recipe, weights)
    losses = [run.step(run.batches[0])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [run.step(batch) for batch in run.batches[1:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    run.assert_equals_a_plain_run(losses, recipe, weights)


@pytest.mark.parametrize("block", [None, (1, -1), (1, 128)], ids=str)
def test_more_than_2_to_the_31_elements(block):
    if torch.cuda.mem_get_info()[0] < 14e9:
        pytest.skip("needs 14 GB")
    # The last band of rows lies wholly past element 2**31, and holds every amax.
    rows, columns, band = 2**19 + 128, 4096, 128
    x = torch.zeros(rows, columns, device="cuda", dtype=torch.bfloat16)
    x[-band:].normal_()
    expected = ottava.quantize(x[-band:].cpu(), block=block, both_layouts=True)
    q = ottava.quantize(x, block=block, both_layouts=True)
    del x
    assert_identical(q.codes[-band:].cpu(), expected.codes)
    assert_identical(q.t().codes[:, -band:].cpu(), expected.t().codes)
    assert q.codes[:-band].view(torch.int64).count_nonzero() == 0
    assert_identical(
        q.dequantize(torch.bfloat16)[-band:].cpu(), expected.dequantize(torch.bfloat16)
    )
    del q
    torch.cuda.empty_cache()
