"""The layer's three products, over shapes and values."""

import copy

import numpy as np
import pytest
import torch

import ottava
import reference
from ottava import Cast, Recipe
from reference import assert_identical, error, passes


def make(recipe, device, tokens=40, sizes=(100, 50), dtype=torch.float32, bias=True):
    layer = ottava.Linear(*sizes, bias, device, dtype, recipe=recipe)
    x, dy = (torch.randn(tokens, size, device=device, dtype=dtype) for size in sizes)
    return layer, x, dy


def overflowed_within(layer, x, result):
    """A limit of docs/cuda.md: cuBLASLt applies row and block scales one after the other."""
    has_blocks = layer.recipe.input.block is not None
    return result.is_cuda and has_blocks and x.abs().max() > 1e33 and not result.isfinite().all()


def assert_matches_reference(layer, x, dy, casts):
    expected = reference.layer(x, layer.weight, layer.bias, dy, casts)
    for actual, wanted in zip(passes(layer, x, dy), expected, strict=False):
        assert actual.dtype == x.dtype
        assert error(actual, wanted) < reference.product_tolerance(x.dtype, x.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [(1, (100, 50)), (17, (100, 50)), (127, (260, 130)), (4092, (40, 24)), (256, (128, 256))],
)
def test_products_equal_the_reference(recipe, dtype, tokens, sizes, device):
    assert_matches_reference(*make(recipe, device, tokens, sizes, dtype), reference.RECIPES[recipe])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[0, 0],
        lambda x: x.view(2, 3, 4, 64),
        lambda x: x.transpose(0, 1),
        lambda x: x.view(64, 24).t(),
        lambda x: x[:, 1:3],
        lambda x: x.view(12, 128)[:, 3:67],
        lambda x: x.view(12, 128)[:, ::2],
        lambda x: x[0, :1].expand(9, 64),
        lambda x: x[:, :, :1].expand(6, 4, 64),
    ],
)
def test_any_rank_and_strides(recipe, arrange, device):
    layer = ottava.Linear(64, 64, device=device, recipe=recipe)
    x, dy = (arrange(torch.randn(6, 4, 64, device=device)) for _ in range(2))
    assert layer(x).shape == x.shape
    assert_matches_reference(layer, x, dy, reference.RECIPES[recipe])


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)])
def test_empty_input(recipe, shape, device):
    layer = ottava.Linear(64, 8, device=device, recipe=recipe)
    x = torch.empty(shape, device=device)
    y, dx, dw, db = passes(layer, x, x[..., :8])
    assert (y.shape, dx.shape) == ((*shape[:-1], 8), shape)
    assert_identical([dw, db], [torch.zeros_like(p) for p in layer.parameters()])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("sizes", [(0, 5), (5, 0)])
def test_no_features(recipe, sizes, device):
    layer, x, dy = make(recipe, device, 3, sizes)
    plain = torch.nn.Linear(*sizes, device=device)
    torch.nn.init.normal_(plain.bias)
    layer.load_state_dict(plain.state_dict())
    torch.testing.assert_close(passes(layer, x, dy), passes(plain, x, dy))


def test_zeros_are_exact_and_the_next_step_is_accurate(recipe, device):
    layer, x, dy = make(recipe, device, 200, bias=False)
    for zeroed in (passes(layer, 0 * x, dy)[::2], passes(layer, x, 0 * dy)[1:]):
        assert not any(result.any() for result in zeroed)
    x[:130] = 0
    assert not layer(x)[:130].any()
    ottava.sync_scales(layer)
    exact = reference.layer(x, layer.weight, None, dy, [None] * 3)
    assert max(map(error, passes(layer, x, dy), exact)) < 0.08
    torch.nn.init.zeros_(layer.weight)
    assert not any(result.any() for result in passes(layer, x, dy)[:2])


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_a_non_finite_value_shows_and_the_next_batch_is_clean(recipe, poison, where, device):
    layer, x, dy = make(recipe, device)
    clean = passes(layer, x, dy)
    ottava.sync_scales(layer)
    target = {"input": x, "weight": layer.weight.data, "gradient": dy}[where]
    kept = target[37, 45].item()
    target[37, 45] = poison
    results = passes(layer, x, dy)
    for index in {"input": (0, 2), "weight": (0, 1), "gradient": (1, 2, 3)}[where]:
        assert not results[index].isfinite().all()
    ottava.sync_scales(layer)
    target[37, 45] = kept
    assert_identical(passes(layer, x, dy), clean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "magnitudes", [(1e-30, 1e-2, 1e-3), (1e30, 1e-30, 1), (1e-17, 1e-16, 1e-17), (1e36, 1, 1e-34)]
)
def test_extreme_magnitudes(recipe, dtype, magnitudes, device):
    layer, x, dy = make(recipe, device, dtype=dtype, bias=False)
    for tensor, magnitude in zip((x, layer.weight.data, dy), magnitudes, strict=True):
        tensor.mul_(magnitude)
    exact = reference.layer(x, layer.weight, None, dy, [None] * 3)
    for actual, wanted in zip(passes(layer, x, dy), exact, strict=False):
        assert error(actual, wanted) < 0.08 or overflowed_within(layer, x, actual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "casts",
    [
        [None, ("e4m3", (1, 32), "pow2"), None],
        [("e4m3", None, "amax"), None, ("e5m2", None, "amax")],
        [("e4m3", None, 0.02), ("hif8", None, "pow2"), None],
        [("e5m2", (1, -1), "amax"), ("e5m2", (32, 1), "pow2-floor"), ("hif8", (16, 48), "amax")],
    ],
)
def test_custom_recipes(casts, dtype, device):
    recipe = Recipe(*(cast and Cast(*cast) for cast in casts))
    assert_matches_reference(*make(recipe, device, dtype=dtype), casts)


def test_high_precision_weight_gradient(recipe, device):
    layer, x, dy = make(Recipe.named(recipe).replace(high_precision_weight_grad=True), device)
    _, dx, dw, _ = passes(layer, x, dy)
    assert error(dw, dy.double().t() @ x.double()) < 1e-6
    expected = reference.layer(x, layer.weight, None, dy, reference.RECIPES[recipe])[1]
    assert error(dx, expected) < reference.product_tolerance(x.dtype, device)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8-32x32"])
@pytest.mark.parametrize("outlier", [1, 100, 1000])
def test_folded_mx_is_close_to_exact_mx(name, outlier, device):
    layer, x, dy = make(Recipe.named(name).replace(exact=True), device, 256, (512, 256))
    channels = torch.randperm(512)[:4]
    x[:, channels] *= outlier
    layer.weight.data[:, channels] /= outlier
    exact = passes(layer.cpu(), x.cpu(), dy.cpu())
    layer.recipe = Recipe.named(name).folded()
    assert layer.recipe.input.block == (1, 128)
    folded = passes(layer.to(device), x, dy)
    assert max(map(error, folded, exact)) < 1e-3


def saved_bytes(layer, x):
    sizes = []

    def pack(tensor):
        sizes.append(0 if tensor is layer.weight else tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(x)
    return sum(sizes)


def test_the_input_is_saved_in_one_byte_and_not_at_all_when_frozen(recipe, device):
    layer, x, _ = make(recipe, device, 256, (256, 64))
    x.requires_grad_()
    assert x.numel() <= saved_bytes(layer, x) <= 1.04 * x.numel()
    layer.requires_grad_(False)
    assert saved_bytes(layer, x) <= 8


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 7), "7 features, but the layer takes 8"),
        (torch.ones(2, 8, dtype=torch.int64), "must be float32, bfloat16 or float16"),
        (torch.ones(()), "at least one axis"),
    ],
)
def test_bad_input_is_named(x, message, device):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ottava.Linear(8, 4, device=device)(x.to(device))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Recipe.named("fp9"), "unknown recipe 'fp9'; choose from: tensorwise"),
        (lambda: Cast(block=(1, 32), scale="delayed"), "takes no block"),
        (lambda: Recipe(input=Cast(block=(1, 32), scale=2.0)), "takes no block"),
        (lambda: Recipe(input=Cast(scale="given")), "cannot be given"),
        (lambda: Cast(scale=0), "must be positive"),
        (lambda: Recipe(None, None, None), "at least one operand"),
        (lambda: Recipe(margin=1), "need an operand with a delayed scale"),
        (lambda: Recipe(exact=True), "needs an operand with MX blocks"),
        (lambda: Recipe.named("delayed").replace(history=0), "history must be"),
        (lambda: Recipe.named("delayed").replace(reduce="mean"), "reduce must be"),
        (lambda: Recipe.named("delayed").replace(history="4"), "history must be an integer"),
        (lambda: Recipe(exact=None), "exact must be True or False"),
        (lambda: Recipe(input="e4m3"), "ottava.Cast or None"),
    ],
)
def test_recipes_that_cannot_work_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_fp32_keeps_values_at_the_bottom_of_its_range(recipe, device):
    layer, x, dy = make(recipe, device, bias=False)
    x *= 3e-38
    layer.weight.data *= 1e10
    exact = reference.layer(x, layer.weight, None, 1e10 * dy, [None] * 3)
    assert max(map(error, passes(layer, x, 1e10 * dy), exact)) < 0.08


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_largest_input_gives_a_finite_output(recipe, dtype, device):
    layer = ottava.Linear(2, 1, False, device, dtype, recipe=recipe)
    layer.weight.data.fill_(2**-8)
    lowest = torch.finfo(dtype).min
    y = layer(torch.tensor([lowest, 0], dtype=dtype, device=device))
    exact = pytest.approx(lowest * 2**-8, rel=0.01)
    assert y.item() == exact or overflowed_within(layer, torch.tensor(lowest), y)


@pytest.mark.parametrize("scale", [0.1, np.float32(0.1), 2.0**-126, 2.0**126])
def test_a_static_scale_survives_copying(scale):
    recipe = Recipe(input=Cast(scale=scale))
    assert {copy.deepcopy(recipe)} == {recipe} != {Recipe(input=Cast(scale=0.2))}


def test_recipes_take_numpy_numbers():
    block, delayed = Cast(block=(np.int64(1), np.int32(32))), Cast(scale="delayed")
    given = Recipe(block, block, delayed, np.True_, history=np.int64(4))
    block = Cast(block=(1, 32))
    assert repr(given) == repr(Recipe(block, block, delayed, True, history=4))
