"""The update against torch.optim.AdamW."""

import random

import pytest
import torch
from torch import nn

from ottava.optim import STATES, AdamW

SHAPES = [(), (0,), (1,), (3, 5), (127,), (128,), (129, 3), (2, 3, 4, 5), (40_000,)]
EIGHT_BIT = ["fp8", "hif8", "mxfp8"]


def twins(device, shapes=SHAPES):
    ours = [nn.Parameter(torch.randn(shape, device=device) * 0.1) for shape in shapes]
    return ours, [nn.Parameter(p.detach().clone()) for p in ours]


def give_gradients(ours, theirs, size=1.0):
    for p, q in zip(ours, theirs, strict=True):
        p.grad = torch.randn_like(p) * size
        q.grad = p.grad.clone()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.8, 0.9)},
        {"maximize": True, "weight_decay": 0.3, "eps": 0.1},
        {"betas": (0.0, 0.0), "weight_decay": 0},
    ],
    ids=str,
)
def test_fp32_states_equal_torch(device, options):
    ours, theirs = twins(device)
    optimizers = AdamW(ours, states="fp32", **options), torch.optim.AdamW(theirs, **options)
    for _ in range(100):
        give_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_groups_schedules_closures_and_missing_gradients(device, tensor_lr):
    def run(parameters, optimizer_type, **options):
        lr = torch.tensor(1e-2, device=device) if tensor_lr and options else 1e-2
        groups = [{"params": parameters[:2]}, {"params": parameters[2:3], "weight_decay": 0.5}]
        optimizer = optimizer_type(groups, lr=lr, **options)
        optimizer.add_param_group({"params": parameters[3:], "lr": 1e-3, "amsgrad": True})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=13)
        losses = []
        for step in range(12):

            def closure(step=step):
                optimizer.zero_grad()
                used = [p for i, p in enumerate(parameters) if i != 0 and (i + step) % 3]
                loss = sum((p - 1).square().mean() for p in used)
                loss.backward()
                return loss

            losses.append(optimizer.step(closure).item())
            schedule.step()
        return losses

    ours, theirs = twins(device, [(4,), (5,), (130,), (2, 3)])
    assert run(ours, AdamW, states="fp32") == pytest.approx(run(theirs, torch.optim.AdamW))
    assert_same(ours, theirs)


def test_any_strides(device):
    ours, theirs = twins(device, [(4, 3, 5, 5), (6, 7)])
    ours[0].data = ours[0].data.to(memory_format=torch.channels_last)
    optimizers = AdamW(ours, states="fp32"), torch.optim.AdamW(theirs)
    for _ in range(3):
        give_gradients(ours, theirs)
        ours[1].grad = ours[1].grad.t().contiguous().t()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("states", EIGHT_BIT)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_any_size_tracks_torch(device, states, amsgrad):
    ours, theirs = twins(device)
    optimizers = (
        AdamW(ours, states=states, amsgrad=amsgrad),
        torch.optim.AdamW(theirs, amsgrad=amsgrad),
    )
    for _ in range(10):
        give_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)


def total_updates(device, states, gradient_at, steps, count=2048, **options):
    ours, theirs = (nn.Parameter(torch.zeros(count, device=device)) for _ in range(2))
    options = {"weight_decay": 0} | options
    optimizers = AdamW([ours], states=states, **options), torch.optim.AdamW([theirs], **options)
    for step in range(steps):
        ours.grad = theirs.grad = gradient_at(step)
        for optimizer in optimizers:
            optimizer.step()
    return ours.detach(), theirs.detach()


@pytest.mark.parametrize("states", EIGHT_BIT)
@pytest.mark.parametrize("gradients", ["like", "spread", "rare"])
def test_total_update_follows_adamw(device, states, gradients):
    count = 16384  # with fewer, the length's own scatter is a fifth of its bound
    mean = 0.1 * torch.randn(count, device=device)
    size = 1000 ** -torch.rand_like(mean) if gradients == "spread" else 1.0
    share = 0.02 if gradients == "rare" else 1.0

    def gradient_at(_):
        return (mean + torch.randn_like(mean)) * size * (torch.rand_like(mean) < share)

    ours, theirs = total_updates(device, states, gradient_at, 1000, count)
    error, length = (ours - theirs).norm() / theirs.norm(), ours.norm() / theirs.norm()
    assert error < (0.15 if states != "fp8" else 0.04 if gradients == "like" else 0.08)
    assert abs(length - 1) < 0.03


@pytest.mark.parametrize("states", EIGHT_BIT)
def test_tiny_gradients_beside_large_ones_get_no_large_updates(device, states):
    size = torch.tensor([1e4, 1e-4], device=device).repeat(1024)
    ours, theirs = total_updates(device, states, lambda _: torch.randn_like(size) * size, 200)
    assert ours[1::2].abs().max() < 1.5 * theirs[1::2].abs().max()


@pytest.mark.parametrize("states", EIGHT_BIT)
def test_an_idle_block_learns_afterwards(device, states):
    def gradient_at(step):
        return torch.full((256,), float(step < 5 or step >= 1005), device=device)

    ours, theirs = total_updates(device, states, gradient_at, 1025, 256, betas=(0.9, 0.9))
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), rel=0.05)


def test_elements_stop_when_their_gradient_does(device):
    parameters = [nn.Parameter(torch.zeros(128, device=device)) for _ in EIGHT_BIT]
    groups = [{"params": [p], "states": s} for p, s in zip(parameters, EIGHT_BIT, strict=True)]
    optimizer = AdamW(groups, weight_decay=0)
    gradient = torch.zeros(128, device=device)
    for parameter in parameters:
        parameter.grad = gradient
    for step in range(20_100):
        (gradient if step < 100 else gradient[::2]).normal_()
        if step == 100:
            gradient[1::2] = 0
        if step == 400:
            stopped = [p[1::2].clone() for p in parameters]
        optimizer.step()
    assert_same([p[1::2] for p in parameters], stopped)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
def test_small_updates_count_in_16_bits(device, dtype, start):
    lr = 1e-5 if start else 1e-8
    parameter = nn.Parameter(torch.full((20_000,), start, dtype=dtype, device=device))
    parameter.grad = torch.ones_like(parameter)
    optimizer = AdamW([parameter], lr=lr, weight_decay=0, states="fp32")
    for _ in range(100):
        optimizer.step()
    assert (start - parameter.double()).mean().item() == pytest.approx(100 * lr, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_every_value_that_needs_none(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    parameter = nn.Parameter(values.clone())
    parameter.grad = torch.ones_like(parameter)
    AdamW([parameter], lr=0).step()
    torch.testing.assert_close(parameter.detach(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("states", STATES)
def test_results_do_not_depend_on_threads_or_torchs_generator(device, states):
    start, gradient = torch.randn(2, 100_003, device=device).bfloat16()

    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(threads)
        parameter = nn.Parameter(start.clone())
        parameter.grad = gradient
        optimizer = AdamW([parameter], states=states, max_grad_norm=1.0)
        for _ in range(3):
            optimizer.step()
        return parameter, optimizer.state[parameter]["moments"], optimizer.grad_norm

    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(run(1), run(3), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_elements_and_gradients_draw_different_noise(device):
    parameters = [nn.Parameter(torch.ones(20_000, device=device).bfloat16()) for _ in range(2)]
    parameters[0].grad = torch.ones_like(parameters[0])
    parameters[1].grad = 1 + torch.rand_like(parameters[1])
    AdamW(parameters, lr=2**-9, weight_decay=0).step()
    moved = torch.stack([p != 1 for p in parameters]).float()
    neighbours = torch.stack([moved[0, 1:], moved[0, :-1]])
    assert moved.mean().item() == pytest.approx(0.5, abs=0.02)
    assert max(moved.corrcoef()[0, 1].abs(), neighbours.corrcoef()[0, 1].abs()) < 0.03


@pytest.mark.parametrize("states", EIGHT_BIT)
def test_state_bytes(device, states):
    model = nn.Linear(256, 256, device=device)
    optimizer = AdamW(model.parameters(), states=states, capturable=True)
    held = [t.untyped_storage().nbytes() for s in optimizer.state.values() for t in s.values()]
    assert 2 < sum(held) / (256 * 257) < 2.07


def test_a_step_invalidates_saved_tensors(device):
    parameter = nn.Parameter(torch.ones(3, device=device))
    loss = parameter.square().sum()
    loss.backward(retain_graph=True)
    AdamW([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("seed", range(6))
def test_a_parameters_update_does_not_depend_on_the_others(device, seed):
    generator = random.Random(seed)
    states, amsgrad = generator.choice(STATES), generator.random() < 0.5
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    starts = [
        torch.randn(2, int(2 ** generator.uniform(0, 16)), device=device).to(
            generator.choice(dtypes)
        )
        for _ in range(12)
    ]

    def run(stepping):
        parameters = [nn.Parameter(start[0].clone()) for start in starts]
        optimizer = AdamW(parameters, lr=0.01, states=states, amsgrad=amsgrad)
        for index in stepping:
            parameters[index].grad = starts[index][1]
        for _ in range(3):
            optimizer.step()
        return parameters

    alone = [run([index])[index] for index in range(12)]
    torch.testing.assert_close(run(range(12)), alone, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("offload", [False, True])
def test_a_cuda_graph_follows_the_learning_rate(offload):
    captured, eager = twins("cuda")
    give_gradients(captured, eager)
    lr = torch.zeros((), device="cuda")
    optimizers = [AdamW(p, lr=lr, max_grad_norm=1.0, offload=offload) for p in (captured, eager)]
    for optimizer in optimizers:
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizers[0].step()
    for rate in (0.1, 0.01, 0.5):
        lr.fill_(rate)
        graph.replay()
        optimizers[1].step()
    torch.testing.assert_close(captured, eager, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_refuses_a_learning_rate_on_the_host():
    captured, eager = twins("cuda")
    give_gradients(captured, eager)
    optimizer = AdamW(captured, lr=torch.tensor(0.1))
    optimizer.step()
    with (
        pytest.raises(RuntimeError, match="lr on the GPU"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()
