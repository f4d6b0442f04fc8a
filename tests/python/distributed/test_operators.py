import random

import pytest
import torch

import reference

ops = torch.ops.ottava


@pytest.mark.parametrize("seed", range(24))
def test_windows_of_any_size_get_the_whole_matrixs_codes(device, seed):
    draw = random.Random(seed)
    rows, cols = draw.randint(1, 300), draw.randint(1, 300)
    block = draw.choice([(-1, -1), (1, -1), (-1, 1), (32, 1), (1, 128), (128, 128), (7, 5)])
    format, rule = draw.choice(["e4m3", "e5m2", "hif8"]), draw.choice(["amax", "pow2"])
    matrix = torch.randn(rows, cols, device=device) * 10 ** (6 * torch.rand(rows, 1, device=device))
    values, expected = reference.quantize(matrix, format, block, rule, dither=1 / 4)
    row, col = draw.randint(0, rows), draw.randint(0, cols)
    windows = [
        (down, across)
        for down in (slice(0, row), slice(row, rows))
        for across in (slice(0, col), slice(col, cols))
    ]
    cast = f"{format}/{block[0]}x{block[1]}/{rule}"

    proposals = torch.zeros(4, *expected.shape, device=device)
    for proposal, (down, across) in zip(proposals, windows, strict=True):
        ops.propose_scales(proposal, matrix[down, across], down.start, across.start, cast, None)
    scales, codes = proposals.amax(0), torch.empty_like(matrix, dtype=torch.uint8)
    for down, across in windows:
        part = matrix[down, across]
        ops.cast_shard(codes[down, across], scales, part, down.start, across.start, cast, None)

    reference.assert_identical(scales.cpu(), torch.from_numpy(expected))
    assert reference.error(ops.dequantize(codes, scales, cast, torch.float32), values) < 1e-7


def test_a_skip_flag_beyond_its_storage_is_refused(device):
    x, skip = torch.ones(4, 8, device=device), torch.zeros(2, dtype=torch.int32, device=device)[1:]
    skip.untyped_storage().resize_(4)
    with pytest.raises((ValueError, RuntimeError), match="skip has no memory"):
        ops.propose_scales(x.new_zeros(1, 1), x, 0, 0, "e4m3/-1x-1/amax", skip)


def test_operators_refuse_bad_arguments(device):
    x = torch.ones(40, 8, device=device)
    codes, scales, cast = x.byte(), x[:2].clone(), "e4m3/32x1/amax"
    out, meta = x.new_empty(40, 40), x.to("meta")
    calls = [
        (ops.propose_scales, scales, x, 30, 0, cast, None),
        (ops.propose_scales, scales, x, -1, 0, cast, None),
        (ops.propose_scales, scales, x, 2**62, 0, cast, None),
        (ops.propose_scales, scales.half(), x, 0, 0, cast, None),
        (ops.propose_scales, scales.to(torch.float8_e8m0fnu), x, 0, 0, cast, None),
        (ops.propose_scales, scales, x[:, ::2], 0, 0, cast, None),
        (ops.propose_scales, scales, x.int(), 0, 0, cast, None),
        (ops.propose_scales, scales, x, 0, 0, "e4m3/32x1/given", None),
        (ops.propose_scales, scales, x, 0, 0, cast, x[0, 0]),
        (ops.propose_scales, meta, x, 0, 0, cast, None),
        (ops.cast_shard, codes[1:], scales, x, 0, 0, cast, None),
        (ops.cast_shard, x, scales, x, 0, 0, cast, None),
        (ops.cast_shard, codes.t().contiguous().t(), scales, x, 0, 0, cast, None),
        (ops.cast_shard, codes, scales[:1], x, 0, 0, cast, None),
        (ops.operand_bases, x, "rowwise", 3, None),
        (ops.operand_bases, x, "delayed", 0, None),
        (ops.operand_bases, x, "delayed", 0, scales),
        (ops.operand_bases, x, "none e4m3/1x32/pow2 none", 0, None),
        (ops.cast_operand, codes, "rowwise", 0, None, True, True, False, None, None),
        (ops.cast_operand, x, "rowwise", 0, None, True, True, False, scales, scales),
        (ops.matmul_into, out[1:], x, None, "", x, None, "", None, x.dtype, None),
        (ops.matmul_into, out.t(), x, None, "", x, None, "", None, x.dtype, None),
        (ops.matmul_into, out, x[0], None, "", x, None, "", None, x.dtype, None),
        (ops.matmul_into, out, x, None, "", codes, None, "", None, x.dtype, None),
        (ops.matmul_into, out, x, None, "", codes, scales[:1], cast, None, x.dtype, None),
        (ops.matmul_into, out, x, None, "", x, None, "", x[0], x.dtype, None),
        (ops.matmul_into, out, x, None, "", x, None, "", None, torch.int8, None),
        (ops.matmul_into, out, x, None, "", x, None, "", None, x.dtype, 3),
    ]
    for operator, *arguments in calls:
        with pytest.raises((ValueError, RuntimeError)):
            operator(*arguments)
