import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ottava
import reference
from ottava.experts import GroupedLinear
from reference import assert_identical, error, passes

ops = torch.ops.ottava


def expected(x, weight, dy, sizes, casts):
    """Y, dX and dW, with each operand cast as one matrix and then cut into groups."""

    def cast(matrix, role):
        if casts[role] is None:
            return reference.as_array(matrix)
        dither = reference.weight_dither(matrix) if role == 1 else 0
        return reference.quantize(matrix, *casts[role], gradient=role == 2, dither=dither)[0]

    stack = weight.flatten(0, 1)
    w, w_t = np.split(cast(stack, 1), len(sizes)), np.split(cast(stack.T, 1), len(sizes), axis=1)
    x_rows, x_cols, dy_rows, dy_cols = cast(x, 0), cast(x.T, 0), cast(dy, 2), cast(dy.T, 2)
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(weight.shape)
    for group, (size, end) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        own = slice(end - size, end)
        y[own] = x_rows[own] @ w[group].T
        dx[own] = dy_rows[own] @ w_t[group].T
        dw[group] = dy_cols[:, own] @ x_cols[:, own].T
    return y, dx, dw


class Fixed(torch.nn.Module):
    def __init__(self, layer, sizes):
        super().__init__()
        self.layer = layer
        self.offsets = torch.tensor(sizes).cumsum(0)

    def forward(self, x):
        return self.layer(x, self.offsets.to(x.device))


def problem(recipe, sizes, inputs, outputs, device, dtype=torch.float32, spare=0):
    layer = GroupedLinear(len(sizes), inputs, outputs, device, dtype, recipe=recipe)
    x = torch.randn(sum(sizes) + spare, inputs, device=device, dtype=dtype)
    return Fixed(layer, sizes), x, torch.randn(len(x), outputs, device=device, dtype=dtype)


def check(recipe, sizes, inputs, outputs, device, dtype=torch.float32, spare=0):
    model, x, dy = problem(recipe, sizes, inputs, outputs, device, dtype, spare)
    running = model.layer.recipe.on(device)
    casts = [
        cast and (cast.format, cast.block, cast.scale.replace("delayed", "amax"))
        for cast in (running.input, running.weight, running.grad_output)
    ]
    results = passes(model, x, dy)
    x[sum(sizes) :] = dy[sum(sizes) :] = 0  # they share no scale with the groups
    for actual, wanted in zip(
        results, expected(x, model.layer.weight, dy, sizes, casts), strict=True
    ):
        assert actual.dtype == dtype
        assert error(actual, wanted) < reference.product_tolerance(dtype, device)
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", [(128, 256), (100, 50)])
def test_uneven_and_empty_groups(recipe, features, dtype, device):
    _, _, dw = check(recipe, [0, 1, 33, 94], *features, device, dtype)
    assert not dw[0].any()


def test_random_groups(recipe, device):
    draw = random.Random(recipe)
    for _ in range(6):
        sizes = [draw.choice([0, 1, 16, 31, 128, 150]) for _ in range(draw.randint(0, 4))] + [3]
        draw.shuffle(sizes)
        check(recipe, sizes, draw.randint(1, 140), draw.randint(1, 140), device)


@pytest.mark.parametrize("kept", ["input", "weight", "grad_output"])
def test_an_operand_in_high_precision(kept, device):
    check(ottava.Recipe.named("mxfp8").replace(**{kept: None}), [5, 0, 40], 48, 40, device)


def test_rows_after_the_last_group_give_zeros(recipe, device):
    y, dx, _ = check(recipe, [7, 20], 32, 48, device, spare=5)
    assert not y[27:].any()
    assert not dx[27:].any()


@pytest.mark.parametrize("junk", [1e9, torch.nan])
@pytest.mark.parametrize("sizes", [[7, 20], [0, 0]], ids=str)
@pytest.mark.parametrize(
    "recipe", [*ottava.RECIPES, ottava.Recipe(high_precision_weight_grad=True)], ids=str
)
def test_rows_after_the_last_group_may_hold_anything(recipe, sizes, junk, device):
    model, x, dy = problem(recipe, sizes, 32, 48, device, spare=150)
    end = sum(sizes)
    y, dx, dw = passes(model, x[:end], dy[:end])
    x[end:] = dy[end:] = junk
    with ottava.check(model) if end else contextlib.nullcontext():
        found = passes(model, x, dy)
    assert_identical(found, (F.pad(y, (0, 0, 0, 150)), F.pad(dx, (0, 0, 0, 150)), dw))


@pytest.mark.parametrize("weights", ["plain", "packed"])
def test_an_excluded_layer_runs_in_high_precision(weights, device):
    model, x, dy = problem("rowwise", [7, 20], 32, 48, device)
    ottava.convert(ottava.convert(model, weights=weights), exclude=["layer"])
    wanted = expected(x, model.layer.weight, dy, [7, 20], [None] * 3)
    assert max(map(error, passes(model, x, dy), wanted)) < 1e-6
    assert [(row.recipe, row.note) for row in ottava.summary(model).layers] == [(None, "excluded")]
    assert ottava.summary(ottava.convert(model, "mxfp8")).layers[0].recipe == "mxfp8"


def test_no_rows(recipe, device):
    model, x, dy = problem(recipe, [0, 0], 32, 48, device)
    y, dx, dw = passes(model, x, dy)
    assert (y.shape, dx.shape) == ((0, 48), (0, 32))
    assert_identical(dw, torch.zeros_like(model.layer.weight))


def test_one_group_is_a_linear_layer(recipe, device):
    model, x, dy = problem(recipe, [37], 48, 80, device)
    linear = ottava.Linear(48, 80, False, device, recipe=recipe)
    linear.weight.data.copy_(model.layer.weight[0])
    for actual, wanted in zip(passes(model, x, dy), passes(linear, x, dy), strict=True):
        assert_identical(actual.view_as(wanted), wanted)


def test_a_nan_is_not_lost(recipe, device):
    model, x, dy = problem(recipe, [3, 40], 64, 32, device)
    x[20, 5] = torch.nan
    y, _, dw = passes(model, x, dy)
    assert y[20].isnan().all()
    assert dw[1].isnan().any()


def test_a_frozen_layer_saves_no_input(device):
    model, x, _ = problem("tensorwise", [3, 40], 64, 32, device)
    model.requires_grad_(False)
    y = model(x.requires_grad_())
    assert y.grad_fn.saved_tensors[0] is None


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([4, 2], "cannot fall from 4 to 2"),
        ([-1, 2], "cannot fall from 0 to -1"),
        ([4, 9], "there are 8 rows"),
        ([4, 2**32 + 8], "there are 8 rows"),
        ([8], "must be 2 integers"),
        ([4.0, 8.0], "must be 2 integers"),
    ],
)
def test_bad_offsets(offsets, message, device):
    layer = GroupedLinear(2, 16, 16, device)
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(torch.ones(8, 16, device=device), torch.tensor(offsets, device=device))


def forward_arguments(device):
    ends = torch.tensor([3, 8], dtype=torch.int32)
    x, weight = torch.randn(8, 16, device=device), torch.randn(48, 16, device=device)
    return [x, weight, None, False, ends, False, None, 0, "tensorwise", 24, torch.float32, True]


def backward_arguments(device):
    arguments = forward_arguments(device)
    y, saved, amax = ops.grouped_forward(*arguments)
    dtypes = [torch.float32] * 2
    return [y, saved, *arguments[1:6], amax, None, 0, "tensorwise", 16, *dtypes]


OPERATORS = [(ops.grouped_forward, forward_arguments), (ops.grouped_backward, backward_arguments)]


@pytest.mark.parametrize(("operator", "make"), OPERATORS)
def test_operators_agree_with_their_fakes(operator, make, device):
    torch.library.opcheck(operator, make(device), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(("operator", "make"), OPERATORS)
def test_operators_refuse_wrong_arguments(operator, make, device):
    arguments = make(device)
    for index, value in enumerate(arguments):
        wrong = []
        if torch.is_tensor(value) and value.numel() > 1:
            freed = value.clone()
            freed.untyped_storage().resize_(0)
            wrong = [value.double(), value[:-1], torch.stack([value, value]), freed]
        elif type(value) is int and value:
            wrong = [-1, value + 16, 2**62]
        elif value is False:
            wrong = [True]
        for bad in wrong:
            with pytest.raises((ValueError, RuntimeError)):
                operator(*arguments[:index], bad, *arguments[index + 1 :])
