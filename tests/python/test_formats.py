"""Codes and scales against ml_dtypes, en-dtypes, torchao and the reference."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import ottava
import reference

FORMATS = ["e4m3", "e5m2", "hif8"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
BLOCKS = [None, (1, -1), (-1, 1), (1, 32), (32, 1), (32, 32), (1, 128), (128, 1), (128, 128)]


def numpy_dtype(format):
    if format == "hif8":
        return pytest.importorskip("en_dtypes").hifloat8
    return reference.ML_DTYPES[format]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_encodes_as_the_reference_library_does(format, dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = x.float().numpy()
    top = reference.LARGEST[format]
    with np.errstate(invalid="ignore"):
        saturated = np.where(np.isfinite(values), values.clip(-top, top), values)
        expected = saturated.astype(numpy_dtype(format))
    codes = ottava.quantize(x.to(device), format, scale=1.0).codes.cpu().numpy()
    nan = np.isnan(values)
    assert np.array_equal(codes[~nan], expected.view(np.uint8)[~nan])
    assert np.isnan(codes[nan].view(expected.dtype).astype(np.float32)).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_decodes(format, dtype, device):
    codes = torch.arange(256, dtype=torch.uint8)
    if format == "hif8":
        expected = np.array([reference.hif8_value(code) for code in range(256)], np.float32)
    else:
        expected = codes.numpy().view(numpy_dtype(format)).astype(np.float32)
    q = ottava.Float8Tensor(codes.to(device), torch.ones(1, device=device), format)
    reference.assert_identical(q.dequantize(dtype).cpu(), torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("block", [(1, -1), (1, 32), (1, 48), (32, 32), (40, 64), (32, 1)])
@pytest.mark.parametrize("reach", [100, 120])
def test_bf16_values_under_powers_of_two_are_the_fp32_ones_rounded(format, block, reach, device):
    codes = torch.randint(256, (70, 2100), dtype=torch.uint8, device=device)
    shape = ottava.quantize(torch.ones_like(codes, dtype=torch.float32), block=block).scales.shape
    scales = torch.randint(-reach, 101, shape).float().exp2().to(device)
    q = ottava.Float8Tensor(codes, scales, format, block)
    reference.assert_identical(q.dequantize(torch.bfloat16), q.dequantize().bfloat16())


@pytest.mark.parametrize("format", FORMATS)
def test_fp32_neighbours_of_every_tie_round_correctly(format, device):
    codes = torch.arange(128, dtype=torch.uint8)
    grid = ottava.Float8Tensor(codes, torch.ones(1), format).dequantize()
    grid = grid[grid.isfinite()].sort().values
    ties = (grid[1:] + grid[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    actual = ottava.quantize(x.to(device), format, scale=1.0).dequantize()
    assert np.array_equal(reference.as_array(actual), reference.round_to(x.numpy(), format))


@pytest.mark.parametrize("seed", range(150))
def test_random_casts_equal_the_reference(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    format, dtype = rng.choice(FORMATS), rng.choice(DTYPES)
    block = rng.choice([*BLOCKS, (3, 5), (1, 48), (200, 200), (1, 1), (128, 32)])
    rule = rng.choice(["amax", "pow2", "pow2-floor", 0.037])
    rows, cols = rng.choice([(1, 1), (1, 4100), (17, 33), (129, 257), (300, 96), (40, 2200)])
    magnitude = 1 if dtype == torch.float16 else 10 ** rng.uniform(-30, 30)
    x = (torch.randn(rows, 2 * cols) * torch.randn(rows, 1).exp() * magnitude).to(device, dtype)
    x = rng.choice([x[:, :cols].contiguous(), x[:, 1 : cols + 1], x[:, ::2], x.t()])
    both = rng.random() < 0.5

    q = ottava.quantize(x, format, block, rule, both_layouts=both)
    for actual, source in [(q, x), (q.t(), x.t())][: 1 + both]:
        values, scales = reference.quantize(source, format, block, rule)
        assert np.array_equal(actual.scales.float().cpu().numpy(), scales)
        assert np.array_equal(actual.dequantize().cpu().numpy(), values.astype(np.float32))


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize(("rule", "mode"), [("pow2", "RCEIL"), ("pow2-floor", "FLOOR")])
def test_mx_equals_torchao(format, rule, mode, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (torch.randn(64, 256) * torch.randn(64, 1).mul(4).exp()).bfloat16()
    q = ottava.quantize(x.to(device), format, (1, 32), rule).to("cpu")
    scales, codes = mx.to_mx(x, q.as_float8().dtype, 32, mx.ScaleCalculationMode[mode])
    assert torch.equal(q.codes, codes.view(torch.uint8))
    assert torch.equal(q.scales.view(torch.uint8), scales.view(torch.uint8).view(64, 8))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", ["amax", "pow2", "pow2-floor"])
@pytest.mark.parametrize("magnitude", [0.0, 1e-45, 1e-38, 1e38])
def test_scales_and_their_reciprocals_are_finite_and_not_zero(format, rule, magnitude, device):
    x = torch.full((2, 40), magnitude, device=device)
    for block in (None, (1, 32)):
        q = ottava.quantize(x, format, block, rule)
        scales = q.scales.float()
        assert torch.stack([scales, 1 / scales]).log().isfinite().all()
        assert q.dequantize().isfinite().all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", ["amax", "pow2", "pow2-floor", 1e-30, 1e30])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_values_stay_non_finite(format, rule, poison, device):
    x = torch.randn(40, 70, device=device)
    x[33, 65] = poison
    for block in BLOCKS:
        q = ottava.quantize(x, format, block, rule, both_layouts=True)
        assert not q.dequantize()[33, 65].isfinite()
        assert not q.t().dequantize()[65, 33].isfinite()


def test_a_finite_value_saturates_even_if_scaling_it_overflows(device):
    q = ottava.quantize(torch.tensor([3e38, -3e38], device=device), "e5m2", scale=1e-30)
    assert q.as_float8().float().tolist() == [57344, -57344]


_DIGEST = f"""
import hashlib, itertools, os, torch, ottava
torch.manual_seed(0)
x = torch.randn(150, 333) * torch.randn(150, 1).mul(5).exp()
for isa in ("portable", "avx2", "avx512"):
    if os.fork():
        os.wait()
        continue
    os.environ["OTTAVA_CPU_ISA"] = isa
    torch.set_num_threads(len(isa) % 3 + 1)
    digest = hashlib.sha256()
    for dtype, format, block in itertools.product({DTYPES}, {FORMATS}, {BLOCKS}):
        q = ottava.quantize(x.to(dtype), format, block, both_layouts=True)
        for part in (q.codes, q.t().codes, q.scales, q.t().dequantize(dtype)):
            digest.update(part.view(torch.uint8).numpy().tobytes())
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for format in {FORMATS}:
        digest.update(ottava.quantize(every_bf16, format, scale=1.0).codes.numpy().tobytes())
    print(digest.hexdigest(), flush=True)
    os._exit(0)
"""


def test_instruction_sets_and_thread_counts_give_the_same_bits():
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    digests = subprocess.check_output([sys.executable, "-c", _DIGEST], env=environment).split()
    assert len(digests) == 3
    assert len(set(digests)) == 1


def test_more_than_2_to_the_31_elements(device):
    rows, cols = 2**16 + 3, 2**15
    storage = torch.randn(rows + cols, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((rows, cols), (1, 1))  # every row differs, in little memory
    q = ottava.quantize(x, block=(1, 128), scale="pow2")
    last = ottava.Float8Tensor(q.codes[-4:], q.scales[-4:], block=(1, 128))
    expected = reference.quantize(x[-4:], block=(1, 128), rule="pow2")[0]
    assert np.array_equal(reference.as_array(last.dequantize()), expected)
