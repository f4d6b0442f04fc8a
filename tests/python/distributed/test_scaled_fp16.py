"""The operators behind sums in fp16."""

import pytest
import torch

import reference

ops = torch.ops.ottava


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cols", "terms", "room"), [(1, 1, 1), (1024, 3, 4), (2061, 8, 8)])
def test_halves_are_rounded_once_each_way(device, dtype, cols, terms, room):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny, 1, limits.max], device=device)[:, None]
    values = (sizes * (2 * torch.rand(4, cols, device=device) - 1) ** 9).to(dtype)
    exponents = ops.propose_exponents(values)
    powers = exponents.view(torch.float8_e8m0fnu).float()
    expected = torch.from_numpy(reference.quantize(values, "e5m2", (1, 1024), "pow2")[1])
    reference.assert_identical(powers.cpu(), expected)

    scales = room * powers.repeat_interleave(1024, 1)[:, :cols]
    halves = ops.encode_scaled_fp16(values, exponents, terms)
    reference.assert_identical(halves, (values / scales).half())
    assert (halves * terms).isfinite().all()
    ops.decode_scaled_fp16(values, halves, exponents, terms, 1 / 3)
    reference.assert_identical(values, (halves * (scales * (1 / 3))).to(dtype))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_its_block_alone(device, bad):
    values = torch.ones(1030, device=device)
    values[5] = bad
    exponents = ops.propose_exponents(values)
    ops.decode_scaled_fp16(values, ops.encode_scaled_fp16(values, exponents, 2), exponents, 2, 1)
    assert values[:1024].isnan().all()
    assert values[1024:].eq(1).all()


def test_rows_may_be_empty(device):
    values = torch.ones(2, 0, device=device)
    exponents = ops.propose_exponents(values)
    halves = ops.encode_scaled_fp16(values, exponents, 2)
    ops.decode_scaled_fp16(values, halves, exponents, 2, 1)
    assert exponents.shape == halves.shape == (2, 0)


def test_bad_arguments_are_named(device):
    x = torch.ones(2, 8, device=device)
    exponents = ops.propose_exponents(x)
    for cause, operator, *arguments in [
        ("at least one term", ops.encode_scaled_fp16, x, exponents, 0),
        ("the exponents must", ops.encode_scaled_fp16, x, exponents[:1], 2),
        ("the exponents must", ops.encode_scaled_fp16, x, exponents.float(), 2),
        ("contiguous rows", ops.encode_scaled_fp16, x[:, ::2], exponents, 2),
        ("the halves must", ops.decode_scaled_fp16, x, x, exponents, 2, 1),
        ("the halves must", ops.decode_scaled_fp16, x[:, 1:], x.half(), exponents, 2, 1),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            operator(*arguments)
