"""Short runs that between them reach every kernel. Each raises if a result is wrong."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import cycle, product

import torch
from torch import Tensor, nn
from torch.testing import assert_close

import ottava
from ottava._ops.layout import FLOAT_DTYPES
from ottava.checking.session import check
from ottava.experts import Experts, GroupedLinear
from ottava.fused import GatedMLP
from ottava.optim import STATES, AdamW
from ottava.weights import MODES

Probe = Callable[[torch.device], None]

# Tokens, inputs and outputs: one with partial blocks on every side, and one with none.
_SHAPES = ((131, 200, 73), (256, 128, 256))

_assert_equal = partial(assert_close, rtol=0, atol=0, check_device=False)


def _values(rows: int, cols: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Rows of unlike sizes, so that blocks have unlike scales."""
    return (torch.randn(rows, cols) * torch.rand(rows, 1)).to(device, dtype)


def _checked_pass(model: nn.Module, x: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    with check(model) as checked:
        y = model(x, *arguments)
        gradients = torch.autograd.grad(y, (x, *model.parameters()), y.detach().flip(0))
    if len({row.product for row in checked.report().products}) < 3:
        raise AssertionError("the check did not see all three products")
    return y.detach(), *gradients


def _layers(recipe: str, device: torch.device) -> None:
    for (tokens, inputs, outputs), dtype in product(_SHAPES, FLOAT_DTYPES):
        layer = ottava.Linear(inputs, outputs, device=device, dtype=dtype, recipe=recipe)
        x = _values(tokens, inputs, device, dtype)
        _checked_pass(layer, x)
        if layer.scale_state is not None:
            ottava.sync_scales(layer)
            _assert_equal(layer.scale_state[0, 1], x.abs().max().float())
            _checked_pass(layer, x.t().contiguous().t() / 2)


def _decoding(device: torch.device) -> None:
    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 1)
    scales = torch.tensor([[1.0], [0.3], [2.0**-20]])
    for format, dtype in product(("e4m3", "e5m2", "hif8"), FLOAT_DTYPES):
        host = ottava.Float8Tensor(codes, scales, format, (1, -1))
        if format == "hif8":  # torch has no dtype for it, but it must encode back to its codes
            values = host.dequantize()
            _assert_equal(ottava.quantize(values[0].to(device), format, scale=1).codes, codes[0])
        else:
            values = host.as_float8().float() * scales
        _assert_equal(host.to(device).dequantize(dtype), values.to(dtype), equal_nan=True)


def _experts(device: torch.device) -> None:
    ends = torch.tensor([0, 1, 34, 128])
    for recipe in ottava.RECIPES:
        layer = GroupedLinear(len(ends), 128, 64, device, torch.bfloat16, recipe=recipe)
        _checked_pass(layer, _values(128, 128, device, torch.bfloat16), ends)
        # Routed tokens are aligned for the single launch that some devices have.
        choices = torch.rand(50, 4).topk(2).indices.to(device)
        experts = Experts(4, 128, 128, device=device, dtype=torch.bfloat16, recipe=recipe)
        tokens = _values(50, 128, device, torch.bfloat16)
        _checked_pass(experts, tokens, choices, tokens.new_full((50, 2), 0.5))


def _fused_blocks(device: torch.device) -> None:
    x = _values(70, 96, device, torch.float32).requires_grad_()
    for recipe, activation in zip(ottava.RECIPES, cycle(("silu", "gelu_tanh"))):
        norm = nn.RMSNorm(96, device=device)
        mlp = GatedMLP(96, 200, True, device, activation=activation, norm=norm, recipe=recipe)
        inner = norm(x)
        y = mlp.down_proj(mlp.act_fn(mlp.gate_proj(inner)) * mlp.up_proj(inner))
        gradients = torch.autograd.grad(y, (x, *mlp.parameters()), y.detach().flip(0))
        # A last bit's difference before a cast can move a code by a whole step.
        for fused, apart in zip(_checked_pass(mlp, x), (y, *gradients), strict=True):
            _assert_near(fused, apart, 0.02)


def _held_weights(mode: str, device: torch.device) -> None:
    for recipe in ottava.RECIPES:
        plain = nn.Linear(200, 73, device=device)
        layer = ottava.convert(copy.deepcopy(plain), recipe, weights=mode)
        x = _values(40, 200, device, torch.float32)
        optimizers = (
            AdamW(layer.parameters(), lr=0.1),
            torch.optim.AdamW(plain.parameters(), lr=0.1),
        )
        for _ in range(2):
            layer.weight.grad = plain.weight.grad = torch.randn_like(plain.weight)
            for optimizer in optimizers:
                optimizer.step()
            y, dx, *_ = _checked_pass(layer, x)
            _assert_equal(_checked_pass(layer, x)[:2], (y, dx))
            _assert_near(layer.weight.clone(), plain.weight, 0.03)
            _assert_near(y, plain(x), 0.07)


def _optimizer(states: str, device: torch.device) -> None:
    start = torch.randn(67, 300)
    gradients = [_values(67, 300, start.device, torch.float32) for _ in range(6)]

    def movement(make: Callable[..., torch.optim.Optimizer], where: torch.device) -> Tensor:
        weight = nn.Parameter(start.to(where, copy=True))
        optimizer = make([weight], lr=0.01)
        for i, gradient in enumerate(gradients):
            (weight * gradient.to(where)).sum().backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
        return weight.detach().cpu() - start

    expected = movement(torch.optim.AdamW, start.device)
    for grads in (None, "fp16"):
        ours = partial(AdamW, states=states, grads=grads)
        moved = movement(ours, device)
        _assert_equal(moved, movement(ours, start.device))
        _assert_near(moved, expected, 0.06 if states != "fp32" else 0.01 if grads else 1e-4)


def _assert_near(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((actual.cpu() - expected.cpu()).detach().norm() / expected.detach().norm())
    if not error <= tolerance:
        raise AssertionError(f"the relative error is {error:.2g}, past {tolerance}")


PROBES: dict[str, Probe] = {
    **{f"casts and products, {recipe}": partial(_layers, recipe) for recipe in ottava.RECIPES},
    "decoding": _decoding,
    "fused blocks": _fused_blocks,
    "grouped products": _experts,
    **{f"{mode} weights": partial(_held_weights, mode) for mode in MODES if mode != "plain"},
    **{f"AdamW, {states} moments": partial(_optimizer, states) for states in STATES},
}
