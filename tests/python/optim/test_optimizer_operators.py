"""The operators, called directly: the codecs against references, and bad arguments."""

import os
import subprocess
import sys

import en_dtypes
import ml_dtypes
import numpy as np
import pytest
import torch

from ottava._ops import ops


def grid_of(dtype):
    values = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    return torch.tensor(np.sort(values[np.isfinite(values)]))


@pytest.mark.parametrize(
    ("states", "dtype", "top"),
    [
        ("fp8", ml_dtypes.float8_e4m3fn, 448),
        ("mxfp8", ml_dtypes.float8_e4m3fn, 448),
        ("hif8", en_dtypes.hifloat8, 15),
    ],
)
def test_the_first_moment_rounds_to_a_neighbour_without_bias(device, states, dtype, top):
    # With these betas, m is the gradient and v stays one. Each block's scale is one.
    grid = grid_of(dtype).to(device)
    values = top * 2 ** (-28 * torch.rand(512, device=device))
    values[::32] = top
    gradient = values.repeat(1000)
    count = len(gradient)
    moments = ops.encode_moments(torch.ones(2, count, device=device), states)
    arguments = update_arguments(device, count) | {"gradients": [gradient], "moments": [moments]}
    ops.adamw_update(**arguments | {"numbers": [0, 0, 1 - 1e-12, 0, 0], "states": states})

    rounded = ops.decode_moments(moments, count, states, False)[0].view(1000, -1)
    index = torch.searchsorted(grid, values)
    below, above = grid[index - 1], grid[index]
    assert ((rounded == below) | (rounded == above)).all()
    assert ((rounded.mean(0) - values).abs() < 0.07 * (above - below)).all()


@pytest.mark.parametrize(("binades", "mantissa_bits"), [(0.4, 9), (3, 6), (7, 5), (30, 3), (60, 2)])
def test_the_fitted_float_spends_free_bits_on_mantissa(device, binades, mantissa_bits):
    roots = 2 ** (binades * (torch.rand(1280, device=device) - 0.5) + 0.5)
    roots[::7] = 0
    moments = ops.encode_moments(torch.stack([roots * 0, roots.square()]), "fp8")
    found = ops.decode_moments(moments, 1280, "fp8", False)[1].sqrt()
    torch.testing.assert_close(found, roots, rtol=2.0 ** -(mantissa_bits + 1), atol=0)


@pytest.mark.parametrize("states", ["fp8", "hif8", "mxfp8"])
def test_a_second_moment_far_under_its_block_is_not_lost(device, states):
    values = torch.tensor([[0.0, 0.0, 0.0], [1e30, 1e-30, 0.0]], device=device)
    found = ops.decode_moments(ops.encode_moments(values, states), 3, states, False)
    assert (found[1] > 0).tolist() == [True, True, False]


EVERY_KERNEL = """
import hashlib, torch
from ottava.optim import STATES, AdamW
values = (torch.arange(3000.0) * 7919 % 1009 - 500) / (1 + torch.arange(3000.0) % 300)
parameters = [torch.nn.Parameter(values.to(dtype)) for dtype in [torch.bfloat16, torch.half] * 2]
groups = [{"params": [p], "states": states} for p, states in zip(parameters, STATES)]
optimizer = AdamW(groups, lr=0.1, amsgrad=True, grads="fp16", max_grad_norm=1.0)
digest = hashlib.sha256()
for step, p in enumerate(parameters * 3):
    p.backward(values.roll(step).to(p.dtype))
    optimizer.step()
    digest.update(p.detach().view(torch.uint8).numpy())
    digest.update(optimizer.state[p]["moments"].numpy())
print(digest.hexdigest())
"""


def test_every_instruction_set_gives_the_same_bits():
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", EVERY_KERNEL], env=os.environ | {"OTTAVA_CPU_ISA": isa}
        )
        for isa in ("portable", "avx2", "avx512")
    }
    assert len(digests) == 1


def update_arguments(device, count=40):
    return {
        "parameters": [torch.zeros(count, device=device)],
        "gradients": [torch.ones(count, device=device)],
        "scales": [torch.ones((), device=device)],
        "moments": [ops.encode_moments(torch.zeros(2, count, device=device), "fp8")],
        "steps": [torch.tensor(0, device=device)],
        "offsets": [0],
        "status": torch.tensor([1.0, 1.0, 0.0], device=device),
        "device_lr": torch.ones((), device=device),
        "numbers": [0.1, 0.9, 0.99, 1e-8, 0.0],
        "states": "fp8",
        "amsgrad": False,
        "maximize": False,
        "masters": [],
    }


def good_calls(device):
    update = update_arguments(device)
    total, number = torch.zeros((), dtype=torch.float64, device=device), update["device_lr"]
    (gradient,), (moments,) = update["gradients"], update["moments"]
    update |= {"parameters": [gradient.bfloat16()], "masters": [gradient.clone()]}
    return {
        ops.adamw_update: list(update.values()),
        ops.add_squared_norm: [total, [gradient], [number], 1.0],
        ops.compute_step_status: [total, torch.tensor([0, 0], device=device), 1.0, number, number],
        ops.decode_moments: [moments, 40, "fp8", False],
        ops.encode_moments: [torch.zeros(2, 40, device=device), "fp8"],
        ops.accumulate_gradient: [gradient.half(), number.clone(), gradient, 1.0, False],
    }


def without_memory(tensor):
    freed = tensor.clone()
    freed.untyped_storage().resize_(0)
    return freed


def spoilt(argument, any_size):
    if isinstance(argument, torch.Tensor):
        yield from (argument.to(torch.int16), argument.to_sparse(), without_memory(argument))
        if not any_size:
            yield argument.flatten().repeat(2)
    elif isinstance(argument, list):
        yield argument * 2
        yield from ([each] for each in spoilt(argument[0], any_size))
    elif isinstance(argument, str):
        yield "int4"


def test_bad_arguments_are_refused(device):
    refused = 0
    for operator, arguments in good_calls(device).items():
        operator(*arguments)
        for position, argument in enumerate(arguments):
            for bad in spoilt(argument, (operator, position) == (ops.add_squared_norm, 1)):
                with pytest.raises((ValueError, RuntimeError)):
                    operator(*arguments[:position], bad, *arguments[position + 1 :])
                refused += 1
    assert refused > 80


def test_misplaced_moments_are_refused(device):
    arguments = update_arguments(device)
    (moments,) = arguments["moments"]
    with pytest.raises((ValueError, RuntimeError), match="aligned"):
        ops.adamw_update(**arguments | {"moments": [torch.cat([moments[:1], moments])[1:]]})
    with pytest.raises((ValueError, RuntimeError), match="contiguous"):
        ops.adamw_update(**arguments | {"moments": [moments.repeat(2)[::2]]})
    with pytest.raises((ValueError, RuntimeError), match="cannot have -1 elements"):
        ops.decode_moments(moments, -1, "fp8", False)
    assert arguments["steps"][0] == 0
