import io
import math
from collections import OrderedDict
from html import escape

import numpy as np
import pytest
import torch
from torch import nn

import ottava
import reference
from ottava.checking import check
from ottava.tools.train.page import _svg


def measure(layer, x, dy=None):
    with check(layer, "bf16") as checked:
        y = layer(x.requires_grad_())
        y.backward(torch.randn_like(y) if dy is None else dy)
    report = checked.report()
    rows = {row.operand: row for row in report.operands}
    return rows | {row.product: row for row in report.products}


def test_errors_are_those_of_the_reference(recipe, device):
    layer = ottava.Linear(100, 50, device=device, recipe=ottava.Recipe.named(recipe))
    x, dy = torch.randn(70, 100, device=device), torch.randn(70, 50, device=device)
    rows = measure(layer, x, dy)
    arguments = x, layer.weight, layer.bias, dy
    rounded = reference.layer(*arguments, reference.RECIPES[recipe])
    exact = reference.layer(*arguments, [None] * 3)
    for name, got, wanted in zip(
        ("output", "grad_input", "grad_weight"), rounded, exact, strict=False
    ):
        assert rows[name].relative_error == pytest.approx(reference.error(got, wanted), rel=0.01)
        assert rows[name].absolute_error == pytest.approx(np.abs(got - wanted).max(), rel=0.05)
    assert not any(row.advice for row in rows.values())


def test_snr_underflow_and_saturation_are_those_of_the_reference(device):
    layer = ottava.Linear(64, 8, device=device, recipe=ottava.Recipe(ottava.Cast(scale=0.01)))
    x = torch.randn(200, 64, device=device) * torch.logspace(-6, 1, 64, device=device)
    row = measure(layer, x)["input"]
    rounded, _ = reference.quantize(x, rule=0.01)
    assert row.snr == pytest.approx(-20 * math.log10(reference.error(rounded, x)), abs=1e-3)
    assert row.underflow == pytest.approx((rounded == 0).mean())
    assert row.saturation == pytest.approx((x.abs() > 4.48).float().mean().item(), abs=2e-4)
    assert row.advice.startswith("saturates")


class Branches(nn.ModuleDict):
    def forward(self, x, outliers=1.0):
        return sum(layer(x * outliers if name == "c" else x) for name, layer in self.items())


@pytest.mark.parametrize("size", [1e3, 1e6])
@pytest.mark.parametrize("operand", ["input", "weight"])
def test_a_layer_with_outliers_comes_first(recipe, device, operand, size):
    model = Branches(OrderedDict((name, nn.Linear(128, 128)) for name in "abcd")).to(device)
    ottava.convert(model, recipe)
    outliers = torch.ones(128, device=device)
    outliers[5::64] = size
    if operand == "weight":
        model.c.weight.data *= outliers
    with check(model) as checked:
        y = model(torch.randn(128, 128, device=device), outliers if operand == "input" else 1.0)
        y.backward(torch.randn_like(y))
    worst, *others = checked.report().operands
    assert (worst.layer, worst.operand) == ("c", operand)
    assert not any(row.advice for row in others)
    if size == 1e6:
        assert "exclude the layer" in worst.advice
        assert "Look first at c" in str(checked.report())


def test_a_static_scale_that_is_too_small_is_reported_as_saturation(device):
    layer = ottava.Linear(64, 64, device=device, recipe=ottava.Recipe(ottava.Cast(scale=0.01)))
    rows = measure(layer, 8 * torch.randn(64, 64, device=device))
    assert rows["input"].saturation > 0.5
    assert "saturates" in rows["input"].advice


@pytest.mark.parametrize("size", [1.0, 3e4])
def test_what_folding_loses_is_measured_on_any_device(device, size):
    layer = ottava.Linear(128, 64, bias=False, device=device, recipe="mxfp8")
    x = torch.randn(48, 128, device=device)
    x[:, :32] *= size
    layer.weight.data[:, :32] /= size
    rows = measure(layer, x)
    exact, folded = (
        reference.quantize(x, block=block, rule="pow2")[0]
        @ reference.quantize(layer.weight, block=block, rule="pow2", dither=1 / 4)[0].T
        for block in ((1, 32), (1, 128))
    )
    assert rows["output"].folding_error == pytest.approx(reference.error(folded, exact), rel=1e-6)
    assert ("exact=True" in rows["output"].advice) == (size > 1)

    layer.recipe = layer.recipe.replace(exact=True)
    assert measure(layer, x)["output"].folding_error == 0


def test_a_report_is_a_table_a_dict_and_a_figure():
    name = r"a$\frac$<b>"
    model = ottava.convert(nn.Sequential(OrderedDict({name: nn.Linear(32, 32)})))
    with check(model, "bf16") as checked:
        model(torch.randn(8, 32)).backward(torch.zeros(8, 32))
    report = checked.report()

    assert str(report).count(name) == 5
    assert "and 2 more" in report.text(rows=1)
    scalars = report.as_dict()
    assert len(scalars) == 3 * 4 + 2 * 2
    assert all(type(value) is float and math.isfinite(value) for value in scalars.values())
    assert 0.02 < scalars[f"fp8/relative_error/{name}/output"] < 0.06
    figure = report.plot()
    figure.savefig(io.BytesIO(), format="png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [name]


def test_any_name_leaves_the_panels_their_room_and_stays_text(device):
    names = ["<script>alert(1)</script>", "$a_{b$", "base_model_layers_31_self_attn_" * 3]
    model = nn.Sequential(OrderedDict((name, ottava.Linear(8, 8, device=device)) for name in names))
    with check(model, "bf16") as checked:
        model(torch.randn(5, 8, device=device))
    figure = checked.report().plot()
    drawn = _svg(figure)
    assert all(f">{escape(name)}</text>" in drawn for name in names)
    assert all(axes.get_position().width * figure.get_figwidth() > 1.8 for axes in figure.axes)
