import copy

import numpy as np
import pytest
import torch
from torch import nn

import ottava
import reference
from ottava._ops import ops
from reference import as_array, assert_identical, error, passes

FORMATS = ["e4m3", "e5m2", "hif8"]


def packed(values, recipe="tensorwise", frozen=False):
    layer = nn.Linear(*values.shape[::-1], False, values.device, values.dtype)
    layer.weight = nn.Parameter(values.clone(), not frozen)
    return ottava.convert(layer, recipe, weights="packed")


def values_of(layer):
    return layer.state_dict()["weight"]


def bytes_of(layer):
    return ottava.summary(layer).layers[0].bytes


def grid(format):
    """Every magnitude that a packed weight holds under a scale of one."""
    if format == "hif8":
        codes = np.array(sorted(v for v in map(reference.hif8_value, range(128)) if v <= 15))
    else:
        codes = np.arange(128, dtype=np.uint8).view(reference.ML_DTYPES[format]).astype(float)
        codes = codes[np.isfinite(codes)]
    fine = codes[:-1, None] + np.diff(codes)[:, None] * np.arange(256) / 256
    if format != "hif8":
        fine[::2, 127] = np.nan
    return np.append(fine[np.isfinite(fine)], codes[-1])


def weight_recipe(format, block=None):
    return ottava.Recipe(weight=ottava.Cast(format, block, "pow2"), grad_output=ottava.Cast())


@pytest.mark.parametrize("format", FORMATS)
def test_every_value_of_the_grid_is_kept_beside_its_nearest_code(device, format):
    values = torch.tensor(np.stack([grid(format), -grid(format)]), device=device).float() / 1024
    recipe = weight_recipe(format)
    assert torch.equal(values_of(packed(values, recipe)), values.cpu())
    codes = values_of(packed(values, recipe, frozen=True))
    assert np.array_equal(as_array(codes), reference.quantize(values, format, None, "pow2")[0])


@pytest.mark.parametrize("format", FORMATS)
def test_other_values_go_to_the_nearest_of_the_grid(device, format):
    fine = grid(format)
    shares = np.random.default_rng(0).uniform(0.01, 0.49, len(fine) - 1)
    rows = [fine[:-1] + shares * np.diff(fine), fine[1:] - shares * np.diff(fine)]
    values = torch.tensor(np.stack(rows), device=device).float()
    stored = as_array(values_of(packed(values, weight_recipe(format))))
    assert np.array_equal(stored, np.stack([fine[:-1], fine[1:]]))


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (390, 100), (33, 272)])
def test_passes_equal_those_on_its_values_under_powers_of_two(device, recipe, shape):
    spread = torch.logspace(-3, 3, shape[0], device=device)[:, None]
    layer = packed(torch.randn(shape, device=device) * spread, recipe)
    cast = layer.recipe.weight
    plain = nn.Linear(*shape[::-1], False, device)
    plain.load_state_dict({"weight": values_of(layer)})
    ottava.convert(plain, layer.recipe.replace(weight=ottava.Cast(cast.format, cast.block, "pow2")))
    x, dy = (torch.randn(5, size, device=device) for size in shape[::-1])
    for actual, expected in zip(passes(layer, x, dy), passes(plain, x, dy), strict=True):
        assert error(actual, expected) < 1e-6


def test_a_round_trip_through_fp32_restores_every_byte(device):
    # Each block's amax lies within a step of where its scale changes.
    values = (224 + torch.randn(512, 1, device=device) / 16) * torch.logspace(0, -7, 32).to(device)
    cast = "e4m3/1x32/pow2"
    for key in (None, torch.tensor(7, dtype=torch.int32, device=device)):
        parts = ops.pack_weight(values, cast, key)
        again = ops.unpack_weight(*parts, 512, 32, cast, torch.float32)
        assert_identical(ops.pack_weight(again, cast, None), parts)


def test_extreme_values_spoil_nothing_else(device):
    values = torch.tensor([[1.5, float("nan"), -float("inf"), -0.25]], device=device)
    layer = packed(values)
    assert not layer(torch.ones(1, 4, device=device)).isfinite().any()
    with torch.no_grad():
        layer.weight.nan_to_num_(0.0)
    assert values_of(layer).tolist() == [[1.5, 0, 0, -0.25]]
    for size in (torch.finfo(torch.float32).max, 1e-36):
        assert error(values_of(packed(torch.full_like(values, size))), np.full(4, size)) < 2**-10


def test_a_layer_without_elements(device):
    layer = packed(torch.empty(4, 0, device=device))
    y, dx, dw = passes(layer, torch.empty(3, 0, device=device), torch.ones(3, 4, device=device))
    assert (y.tolist(), dx.shape, dw.shape) == ([[0] * 4] * 3, (3, 0), (4, 0))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_small_updates_by_another_optimizer_count(device, options):
    start = 1 + torch.rand(64, 64, device=device).bfloat16()
    layers = [packed(start), packed(start)]
    optimizer = torch.optim.AdamW(
        [layer.weight for layer in layers], 2e-5, weight_decay=0, **options
    )
    for _ in range(100):
        for layer in layers:
            layer.weight.grad = 1 + torch.rand_like(start) / 4
        optimizer.step()
    for layer in layers:
        moved = start.float().cpu() - values_of(layer)
        assert moved.mean() == pytest.approx(100 * 2e-5, rel=0.1)


def test_a_bf16_weight_keeps_twelve_bits_through_copies_and_checkpoints(device):
    layer = packed(torch.randn(24, 40, device=device))
    values = values_of(layer)
    layer.bfloat16()
    assert (layer.weight.dtype, values_of(layer).dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(layer.weight.cpu(), values.bfloat16())
    assert torch.equal(layer.weight.float().cpu(), values)
    for assign in (False, True):
        other = packed(torch.zeros_like(layer.weight))
        other.load_state_dict(layer.state_dict(), assign=assign)
        assert other.weight.dtype == torch.bfloat16
        assert torch.equal(values_of(other), values)
    assert torch.equal(values_of(copy.deepcopy(layer).cpu().to(device)), values)
    assert type(layer.weight.detach().float()) is type(layer.weight.clone()) is torch.Tensor


def test_state_dict_values_are_snapshots(device):
    layer = packed(torch.ones(4, 4, device=device))
    values_of(layer).zero_()
    assert values_of(layer).min() == 1


def test_a_frozen_weight_takes_one_byte_until_a_write_needs_more(device):
    values = torch.randn(64, 64, device=device)
    layer = packed(values, frozen=True)
    layer.load_state_dict({"weight": 3 * values})
    assert bytes_of(layer) == 4096 + 4
    assert error(layer.weight, 3 * values) < 0.03
    before = values_of(layer)
    layer.weight.data += 0.01
    assert bytes_of(layer) == 2 * 4096 + 4
    assert (values_of(layer) - before).mean() == pytest.approx(0.01, rel=0.01)


def test_freezing_loses_nothing_until_the_next_convert(device):
    layer = packed(torch.randn(64, 64, device=device))
    values, x = values_of(layer), torch.randn(2, 64, device=device)
    y = layer.requires_grad_(False)(x)
    assert torch.equal(values_of(layer), values)
    ottava.convert(layer, weights="packed")
    assert bytes_of(layer) == 4096 + 4
    assert torch.equal(layer(x), y)


def test_compiled_forward_saves_no_transposed_weight(device):
    layer = packed(torch.randn(256, 256, device=device))
    torch.compiler.reset()
    compiled, saved = torch.compile(layer, backend="aot_eager", fullgraph=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(torch.randn(2, 256, device=device, requires_grad=True))
    own = {part.data_ptr() for part in (layer.weight.store.codes, layer.weight.store.remainder)}
    assert sum(t.nbytes for t in saved if t.data_ptr() not in own) < 256 * 256 / 4


def test_operators_refuse_what_does_not_fit(device):
    cast, values = "e4m3/1x32/pow2", torch.randn(8, 40, device=device)
    codes, remainder = ops.pack_weight(values, cast, None)
    clock = torch.ones(1, dtype=torch.int64, device=device)
    ledger = torch.zeros(32, dtype=torch.uint8, device=device)
    for call in (
        lambda: ops.pack_weight(values.double(), cast, None),
        lambda: ops.pack_weight(values, cast, clock),
        lambda: ops.pack_weight(values, "e4m3/0x0/pow2", None),
        lambda: ops.unpack_weight(codes[1:], remainder, 8, 40, cast, torch.float32),
        lambda: ops.unpack_weight(codes, remainder[1:], 8, 40, cast, torch.float32),
        lambda: ops.unpack_weight(codes, remainder, -8, -40, cast, torch.float32),
        lambda: ops.unpack_weight(codes, remainder, 8, 40, cast, torch.int8),
        lambda: ops.transpose_weight(codes, remainder.float(), 8, 40, cast),
        lambda: ops.refresh_form(values, clock.int(), ledger[:24], codes, cast, False),
        lambda: ops.refresh_form(values, clock, ledger, codes, cast, False),
        lambda: ops.refresh_form(values, clock, ledger[1:25], codes, cast, False),
        lambda: ops.refresh_form(values, clock, ledger[:24], codes[16:], cast, False),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            call()
