import copy

import numpy as np
import pytest
import torch
from torch import nn

import ottava
import reference
from ottava._ops import ops
from reference import as_array, assert_identical, error, passes, share

FORMATS = ["e4m3", "e5m2", "hif8"]


def packed(values, recipe="tensorwise", frozen=False):
    layer = nn.Linear(*values.shape[::-1], False, values.device, values.dtype)
    layer.weight = nn.Parameter(values.clone(), not frozen)
    return ottava.convert(layer, recipe, weights="packed")


def values_of(layer):
    return layer.state_dict()["weight"].to("cpu", copy=True)


def unpacked(codes, remainder, shape, cast):
    count = shape[0] * shape[1]
    values = ops.unpack_weight(codes, remainder, *shape, cast, 0, count, torch.float32, None)
    return values.view(shape)


def bytes_of(layer):
    return ottava.summary(layer).layers[0].bytes


def grid(format):
    """Every magnitude that a packed weight holds under a scale of one."""
    codes = reference.magnitudes(format)
    codes = codes[codes <= 15] if format == "hif8" else codes
    fine = codes[:-1, None] + np.diff(codes)[:, None] * np.arange(256) / 256
    return np.append(fine, codes[-1])


def weight_recipe(format, block=None):
    return ottava.Recipe(weight=ottava.Cast(format, block, "pow2"), grad_output=ottava.Cast())


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_every_value_of_the_grid_is_kept_beside_its_code(device, format, wide):
    values = torch.tensor(np.stack([grid(format), -grid(format)]), device=device).float() / 1024
    cast = f"{format}/-1x-1/pow2/{'wide' if wide else 'narrow'}@0x0"
    codes, remainder = ops.pack_weight(values, cast, None)
    assert torch.equal(unpacked(codes, remainder, values.shape, cast), values)
    expected, _ = reference.quantize(values, format, None, "pow2", dither=1 if wide else 1 / 4)
    assert np.array_equal(as_array(unpacked(codes, remainder[:0], values.shape, cast)), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_other_values_go_to_a_neighbour_without_bias(device, format):
    fine = grid(format)
    values = torch.tensor(np.append(fine[:-1] + np.diff(fine) / 4, fine[-1]), device=device)
    stored = as_array(values_of(packed(values.float()[None], weight_recipe(format))))[0, :-1]
    assert ((stored == fine[:-1]) | (stored == fine[1:])).all()
    assert (stored == fine[1:]).mean() == pytest.approx(1 / 4, abs=0.01)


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
        again = unpacked(*parts, (512, 32), cast)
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
    assert ((layer.weight.cpu() - values).abs() <= values.abs() * 2**-7).all()
    assert torch.equal(layer.weight.float().cpu(), values)
    for assign in (False, True):
        other = packed(torch.zeros_like(layer.weight))
        other.load_state_dict(layer.state_dict(), assign=assign)
        assert other.weight.dtype == torch.bfloat16
        assert torch.equal(values_of(other), values)
    assert torch.equal(values_of(copy.deepcopy(layer).cpu().to(device)), values)
    assert type(layer.weight.detach().float()) is type(layer.weight.clone()) is torch.Tensor


def test_state_dict_values_follow_the_weight_and_write_to_it(device):
    layer = packed(torch.ones(4, 4, device=device).bfloat16())
    values, kept = layer.state_dict()["weight"], copy.deepcopy(layer.state_dict())["weight"]
    values[1:] *= 1 + 2**-10
    assert layer.weight.float().sum() == 16 + 12 * 2**-10
    nn.init.zeros_(layer.weight)
    assert (values.sum(), kept.sum(), type(kept)) == (0, 16, torch.Tensor)
    with pytest.raises(ValueError, match="read-only"):
        values.numpy(force=True).fill(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chain_of_writes_is_rounded_once(device, dtype):
    layer = packed(torch.randn(256, 256, device=device, dtype=dtype))
    for weight in (layer.weight, twin := torch.empty(256, 256, device=device)):
        torch.manual_seed(0)
        nn.init.trunc_normal_(weight, std=0.02)
    assert error(values_of(layer), twin) < 2**-12


@pytest.mark.parametrize("compiled", [False, True])
def test_a_constant_decay_too_small_to_move_an_element_adds_up(device, compiled):
    layer = packed(torch.randn(8, 8, device=device))
    start = values_of(layer)
    torch.compiler.reset()
    decay = torch.compile(torch.mul, backend="aot_eager", fullgraph=True) if compiled else torch.mul
    with torch.no_grad():
        for _ in range(1000):
            decay(layer.weight, 1 - 1e-6, out=layer.weight)
            layer(start.to(device))
    assert share(start - values_of(layer), 1e-3 * start) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    "aside", [torch.clone, lambda w: w + 0, lambda w: w.new_empty(64, 64).copy_(w)]
)
def test_a_weight_that_is_set_aside_in_its_own_dtype_keeps_its_progress(device, aside):
    layer = packed((0.1 * torch.randn(64, 64, device=device)).bfloat16())
    start, optimizer = values_of(layer), ottava.optim.AdamW([layer.weight], 1e-5, weight_decay=0)
    for _ in range(300):
        layer.weight.data = aside(layer.weight.data)
        layer.weight.grad = torch.ones_like(layer.weight)
        optimizer.step()
    assert (start - values_of(layer)).mean() == pytest.approx(3e-3, rel=0.05)


@pytest.mark.parametrize("through", ["copy_", "state_dict", "load_state_dict"])
def test_an_average_moves_as_the_true_one_does(device, through):
    start = values_of(average := packed(0.1 * torch.randn(64, 64, device=device))).to(device)
    target, x = start + 1e-3 * torch.randn_like(start), start[:1]
    for _ in range(300):
        if through == "copy_":
            average.weight.data.copy_(average.weight.data.lerp(target, 0.001))
        elif through == "state_dict":
            average.state_dict()["weight"].lerp_(target, 0.001)
        else:
            average.load_state_dict({"weight": average.state_dict()["weight"].lerp(target, 0.001)})
        average(x)
    moved = average.weight - start
    assert share(moved, (1 - 0.999**300) * (target - start)) == pytest.approx(1, abs=0.05)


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
        lambda: ops.pack_weight(values, f"{cast}/broad@0x0", None),
        lambda: unpacked(codes[1:], remainder, (8, 40), cast),
        lambda: unpacked(codes, remainder[1:], (8, 40), cast),
        lambda: unpacked(codes, remainder, (-8, -40), cast),
        lambda: ops.unpack_weight(codes, remainder, 8, 40, cast, 0, 320, torch.int8, None),
        lambda: ops.unpack_weight(codes, remainder, 8, 40, cast, 1, 320, torch.float32, None),
        lambda: ops.unpack_weight(codes, remainder, 8, 40, cast, -1, 2, torch.float32, None),
        lambda: ops.transpose_weight(codes, remainder.float(), 8, 40, cast),
        lambda: ops.refresh_cache(values, clock.int(), ledger[:24], codes, cast, False),
        lambda: ops.refresh_cache(values, clock, ledger, codes, cast, False),
        lambda: ops.refresh_cache(values, clock, ledger[1:25], codes, cast, False),
        lambda: ops.refresh_cache(values, clock, ledger[:24], codes[16:], cast, False),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            call()


def test_a_new_process_cannot_share_a_packed_weight():
    layer = ottava.convert(nn.Linear(8, 8), weights="packed")
    with pytest.raises(RuntimeError, match="convert it in that process"):
        torch.multiprocessing.get_context("spawn").Process(target=print, args=[layer]).start()
