import copy
import pickle
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import ottava
from ottava.checking import CheckError, check
from ottava.experts import GroupedLinear
from ottava.fused import GatedMLP
from reference import assert_identical

PRODUCTS = ("output", "grad_input", "grad_weight")


def network(recipe="tensorwise", device="cpu", **options):
    layers = OrderedDict(up=nn.Linear(40, 72), act=nn.Tanh(), down=nn.Linear(72, 24))
    return ottava.convert(nn.Sequential(layers).to(device), recipe, **options)


def one_pass(model, tokens=33):
    weight = next(model.parameters())
    x = torch.randn(tokens, weight.shape[1], device=weight.device, requires_grad=True)
    y = model(x)
    y.backward(torch.randn_like(y))


def train(model, steps, autocast=False):
    device = model.up.weight.device
    generator = torch.Generator().manual_seed(1)
    teacher = torch.randn(40, 24, generator=generator) / 6
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        x = torch.randn(33, 40, generator=generator)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            y = model(x.to(device))
        (y.float() - (x @ teacher).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def calls(checked):
    return {(row.layer, row.product): row.calls for row in checked.report().products}


@pytest.mark.parametrize(("against", "autocast"), [("cpu", False), ("cpu", True), ("bf16", True)])
def test_200_steps_raise_no_alarm_and_change_no_result(recipe, device, against, autocast):
    model = network(recipe, device)
    expected = train(copy.deepcopy(model), 200, autocast)
    with check(model, against) as checked:
        assert_identical(train(model, 200, autocast), expected)
    wanted = {(layer, product): 200 for layer in ("up", "down") for product in PRODUCTS}
    del wanted["up", "grad_input"]
    assert calls(checked) == wanted
    assert not any(row.partial_calls for row in checked.report().products)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 1.0])
def test_rounding_and_underflow_of_any_dtype_raise_no_alarm(device, dtype, size):
    mixed = ottava.Recipe(None, ottava.Cast(block=(3, 5)), ottava.Cast("e5m2", scale=2**-10))
    for recipe in ("tensorwise", mixed, ottava.Recipe(high_precision_weight_grad=True)):
        layer = ottava.Linear(50, 1, device=device, recipe=recipe)
        x = torch.randn(50, 7, device=device).t().requires_grad_()
        with check(layer) as checked, torch.autocast(device.type, dtype, dtype != torch.float32):
            y = layer(x)
            y.backward(torch.tensor([[1, -1, 1, -1, 1, -1, 0]]).to(y).t() * size)
        assert len(checked.report().products) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes", [(1e-37, 1, 1), (1, 1, 1e-38), (1e-40, 1e20, 1), (1e30, 1e-30, 1)]
)
def test_vanishing_and_huge_values_raise_no_alarm(recipe, device, dtype, sizes):
    layer = ottava.Linear(70, 40, False, device, dtype, recipe=recipe)
    layer.weight.data *= sizes[1]
    x = (torch.randn(33, 70) * sizes[0]).to(device, dtype).requires_grad_()
    with check(layer) as checked:
        layer(x).backward((torch.randn(33, 40) * sizes[2]).to(x))
    assert len(checked.report().products) == 3


def test_a_value_that_its_cast_rounds_to_infinity_is_named(device):
    layer = ottava.Linear(40, 24, device=device, recipe="blockwise")
    x = torch.randn(3, 40, device=device)
    x[1, 2] = torch.finfo(x.dtype).min
    with pytest.raises(CheckError, match=r"cast of input.*\(1, 2\) is infinite"), check(layer):
        layer(x)


# The casts run in the order: up X, up W, down X, down W, down dY, down W, up dY, up W.
@pytest.mark.parametrize(("fault", "word"), [("wrong scale", "scale"), ("flipped code", "code")])
@pytest.mark.parametrize(
    ("after", "layer", "operand"),
    [(0, "up", "input"), (3, "down", "weight"), (6, "up", "grad_output")],
)
def test_a_wrong_cast_is_caught_and_named(plant, recipe, fault, word, after, layer, operand):
    model = network(recipe)
    plant(fault, after)
    message = rf"layer {layer}, recipe {recipe}, the cast of {operand}.*: {word} \(\d+, \d+\) is"
    with pytest.raises(CheckError, match=message), check(model):
        one_pass(model)


@pytest.mark.parametrize("fault", ["wrong product", "NaN product"])
@pytest.mark.parametrize("against", ["cpu", "bf16"])
@pytest.mark.parametrize(
    ("after", "layer", "product"),
    [(1, "down", "output"), (2, "down", "grad_input"), (5, "up", "grad_weight")],
)
def test_a_wrong_product_is_caught_and_named(plant, recipe, fault, against, after, layer, product):
    model = network(recipe)
    plant(fault, after)
    message = f"layer {layer}, recipe {recipe}, the product for {product}: "
    with pytest.raises(CheckError, match=message), check(model, against):
        one_pass(model)


def test_one_wrong_element_of_a_large_product_is_found_and_measured(plant):
    layer = ottava.Linear(512, 384)
    with check(layer):
        one_pass(layer, 300)
    plant("wrong product")
    with pytest.raises(CheckError, match=r"largest absolute error 100\)"), check(layer) as checked:
        layer(torch.randn(300, 512))
    (row,) = checked.report().products
    norm = (300 * 384 / 3) ** 0.5  # an output's variance is a third
    assert row.relative_error == pytest.approx(100 / norm, rel=0.02)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("where", ["input", "weight", "bias", "grad_output"])
def test_a_nan_never_passes(recipe, device, where, value):
    layer = ottava.Linear(40, 24, device=device, recipe=recipe)
    x, dy = torch.randn(5, 40, device=device), torch.randn(5, 24, device=device)
    tensors = {"input": x, "weight": layer.weight, "bias": layer.bias, "grad_output": dy}
    tensors[where].data.view(-1)[-1] = value
    with (
        pytest.raises(CheckError, match=f"{where}.*is (NaN|infinite)"),
        check(layer, tolerance=float("inf")),
    ):
        layer(x).backward(dy)


def test_the_tolerance_is_the_users(device):
    model = network(device=device)
    with check(model, "bf16", tolerance=0.1):
        one_pass(model)
    with (
        pytest.raises(CheckError, match="up, recipe tensorwise, .* output.*tolerance of 0.01"),
        check(model, "bf16", tolerance=0.01),
    ):
        one_pass(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_their_names(device, reentrant):
    model = network(device=device)
    x = torch.randn(9, 40, device=device, requires_grad=True)
    with check(model, "bf16") as checked:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert calls(checked) == {
        (layer, product): 2 if product == "output" else 1
        for layer in ("up", "down")
        for product in PRODUCTS
    }


def test_backward_is_followed_to_another_thread(device):
    model = network(device=device)
    with check(model) as checked, ThreadPoolExecutor(1) as pool:
        pool.submit(model(torch.randn(9, 40, device=device)).sum().backward).result()
    assert calls(checked)["down", "grad_input"] == calls(checked)["up", "grad_weight"] == 1


def test_two_threads_check_two_models_apart(device):
    models = [network(recipe, device) for recipe in ("delayed", "mxfp8")]
    expected = [train(copy.deepcopy(model), 20 + i) for i, model in enumerate(models)]
    both_inside = threading.Barrier(2, timeout=60)

    def run(i):
        with check(models[i]) as checked:
            both_inside.wait()
            return train(models[i], 20 + i), set(calls(checked).values())

    with ThreadPoolExecutor(2) as pool:
        for i, (state, counts) in enumerate(pool.map(run, range(2))):
            assert_identical(state, expected[i])
            assert counts == {20 + i}


def test_layers_keep_their_names_when_saved_tensors_are_copied(device):
    model = network(device=device)
    model.append(GatedMLP(24, 16, device=device)).append(GroupedLinear(1, 24, 8, device))
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with check(model) as checked, copying:
        x = torch.randn(9, 40, device=device, requires_grad=True)
        model[-1](model[:-1](x), torch.tensor([9])).sum().backward()
    assert list(calls(checked).values()) == [1] * 6 * 3


def test_a_layer_is_found_however_it_is_called_and_wherever_its_weight_moves(device):
    model = network(device=device)
    x = torch.randn(9, 40, device=device)
    with check(model) as checked:
        model.up.forward(x)
        model.bfloat16().up(x.bfloat16())
        torch.func.functional_call(model.up, {"weight": model.up.weight * 2}, x.bfloat16())
        prune.l1_unstructured(model.up, "weight", 0.5)(x.bfloat16())
    assert calls(checked) == {("up", "output"): 4}


def test_layers_with_one_weight_report_together(device):
    model = nn.Sequential(*(ottava.Linear(8, 8, device=device) for _ in range(2)))
    model[1].weight = model[0].weight
    with check(model) as checked:
        one_pass(model)
    assert calls(checked) == {("0 or 1", product): 2 for product in PRODUCTS}
    assert checked.report().unseen_layers == ()


def test_a_layer_that_cannot_be_told_from_its_weight_is_named():
    model = network()
    nn.utils.parametrizations.weight_norm(model.down)
    with pytest.warns(UserWarning, match="parametrised weights: down$"), check(model) as checked:
        one_pass(model)
    report = checked.report()
    assert (report.unseen_layers, report.unchecked_calls) == (("down",), 2)
    assert "No product was seen of down. FP8 calls not checked: 2." in str(report)
    assert report.as_dict().items() >= {("fp8/unseen_layers", 1), ("fp8/unchecked_calls", 2)}


def test_a_backward_pass_whose_forward_pass_came_before_the_block_is_counted(device):
    model = network(device=device)
    earlier = model(torch.randn(9, 40, device=device))
    with check(model) as checked:
        earlier.sum().backward()
        one_pass(model)
    assert (checked.report().unseen_layers, checked.report().unchecked_calls) == ((), 2)


def test_part_of_a_fused_block_can_be_checked(device):
    block = GatedMLP(24, 16, device=device)
    with check(block.up_proj) as checked:
        one_pass(block)
    assert all(calls(checked)["(root)", product] == 1 for product in PRODUCTS)


def test_nothing_is_checked_outside_the_block_or_the_model(plant):
    model, other = network(), network()
    nan = torch.full((3, 40), float("nan"))
    with check(model) as checked:
        assert other(nan).isnan().all()
        assert pickle.loads(pickle.dumps(model))(nan).isnan().all()
        y = model(torch.randn(3, 40))
    y.backward(torch.full_like(y, float("nan")))
    assert model(nan).isnan().all()
    assert calls(checked) == {("up", "output"): 1, ("down", "output"): 1}


def test_operators_are_left_as_they_were_and_stay_usable_as_keys():
    model, operator = network(), torch.ops.ottava.linear_forward.default
    before, table = dict(vars(operator)), {operator: 1}
    with check(model):
        assert operator in table
        one_pass(model)
    assert vars(operator) == before


def test_an_error_in_the_model_leaves_no_check_behind():
    model = network()
    with pytest.raises((ValueError, RuntimeError), match="41 features"), check(model):
        model(torch.randn(3, 41))
    assert model(torch.full((3, 40), float("nan"))).isnan().all()


def test_misuse_is_named():
    model = network()
    with pytest.raises(ValueError, match="against must be"):
        check(model, "gpu")
    for tolerance in (-1, float("nan"), "0.1"):
        with pytest.raises(ValueError, match="tolerance must be"):
            check(model, tolerance=tolerance)
    with pytest.raises(TypeError, match="scaler must be"):
        check(model, scaler=True)
    with pytest.raises(ValueError, match="call ottava.convert"):
        check(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="already being checked"), check(model), check(model.up):
        pass
    with pytest.warns(UserWarning, match="saw no FP8 product"), check(model):
        model(torch.randn(0, 40))


def test_a_recomputed_input_is_reported_under_its_own_layer(device):
    mlp = ottava.fused.GatedMLP(32, 48, device=device, recipe="rowwise")
    with check(mlp) as checked:
        mlp(torch.randn(8, 32, device=device)).sum().backward()
    casts = {row.layer: row.casts for row in checked.report().operands if row.operand == "input"}
    assert casts == {"gate_proj": 2, "down_proj": 2}
