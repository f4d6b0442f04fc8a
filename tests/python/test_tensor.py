"""Float8Tensor, quantize and matmul."""

import io
import random

import pytest
import torch

import ottava
import reference
from reference import assert_identical


@pytest.mark.parametrize("seed", range(60))
def test_matmul_equals_the_product_of_the_dequantised_operands(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, k, n = (rng.choice([5, 17, 64, 130, 256, 1101]) for _ in range(3))
    blocks = [None, (1, -1), (1, 128), (128, 128), (1, 32), (32, 1), (7, 9)]
    block = rng.choice(blocks)

    def operand(rows):
        x = torch.randn(rows, k, device=device)
        format, rule = rng.choice(["e4m3", "e4m3", "e5m2", "hif8"]), rng.choice(["amax", "pow2"])
        return ottava.quantize(x, format, rng.choice([block, rng.choice(blocks)]), rule)

    a, b = operand(m), operand(n).t()
    bias = torch.randn(n, device=device).bfloat16()
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    actual = ottava.matmul(a, b, bias, dtype=dtype)
    expected = a.dequantize().double() @ b.dequantize().double() + bias.double()
    assert actual.dtype == dtype
    assert reference.error(actual, expected) < reference.product_tolerance(dtype, device)


def test_matmul_takes_leading_axes_an_ordinary_operand_and_empty_shapes(device):
    a, b = torch.randn(2, 3, 40, device=device), torch.randn(40, 8, device=device)
    q = ottava.quantize(a)
    assert (q @ b).shape == (2, 3, 8)
    assert reference.error(q @ b, q.dequantize().double() @ b.double()) < 1e-6
    nothing = ottava.matmul(ottava.quantize(a[..., :0]), ottava.quantize(b[:0]), b[0])
    assert_identical(nothing, b[0].expand(2, 3, 8))
    assert (ottava.quantize(a[:0]) @ ottava.quantize(b)).shape == (0, 3, 8)


def test_transposes_share_memory(device):
    x = torch.randn(40, 70, device=device)
    q = ottava.quantize(x, block=(1, 32))
    assert q.t().block == (32, 1)
    assert q.t().codes.data_ptr() == q.codes.data_ptr()
    assert_identical(q.t().dequantize(), q.dequantize().t())
    whole = ottava.quantize(x.view(4, 10, 70))
    assert_identical(whole.transpose(0, 2).dequantize(), whole.dequantize().transpose(0, 2))


def test_both_layouts_are_each_made_from_the_unquantised_tensor(device):
    x = torch.randn(40, 70, device=device)
    q = ottava.quantize(x, block=(1, 32), both_layouts=True)
    assert_identical(q.t().codes, ottava.quantize(x.t().contiguous(), block=(1, 32)).codes)
    assert q.t().codes.is_contiguous()
    assert q.t().t().codes is q.codes
    assert q.nbytes == 2 * x.numel() + 4 * (40 * 3 + 70 * 2)


@pytest.mark.parametrize(
    ("block", "shape"),
    [(None, (-1,)), ((1, 32), (2, 256)), ((1, 32), (4, 4, 32)), ((32, 32), (2, 4, 64))],
)
def test_reshaping_keeps_values(block, shape, device):
    q = ottava.quantize(torch.randn(8, 64, device=device), block=block, scale="pow2")
    assert_identical(q.view(*shape).dequantize(), q.dequantize().view(shape))
    assert q.reshape(shape).codes.data_ptr() == q.codes.data_ptr()


def test_zero_copy_float8_view(device):
    q = ottava.quantize(torch.randn(4, 8, device=device), "e5m2")
    assert q.as_float8().data_ptr() == q.codes.data_ptr()
    assert_identical(q.as_float8().float() * q.scales, q.dequantize())


def test_given_scales(device):
    x = torch.randn(4, 64, device=device)
    measured = ottava.quantize(x, block=(1, 32))
    assert_identical(ottava.quantize(x, block=(1, 32), scale=measured.scales).codes, measured.codes)
    by_tensor = ottava.quantize(x, block=(1, -1), scale=torch.tensor(0.5), both_layouts=True)
    assert_identical(by_tensor.t().dequantize(), ottava.quantize(x.t(), scale=0.5).dequantize())


def test_repr():
    q = ottava.quantize(torch.ones(2, 3), "hif8", (1, -1))
    assert repr(q) == "Float8Tensor(shape=(2, 3), format=hif8, block=(1, -1), device=cpu)"


def test_saves_and_loads_with_weights_only(device):
    q = ottava.quantize(torch.randn(4, 64), block=(1, 32), scale="pow2", both_layouts=True)
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True).to(device)
    assert_identical(loaded.t().dequantize().cpu(), q.t().dequantize())


def test_compiles_without_a_graph_break(device):
    def product(a, b):
        a = ottava.quantize(a, block=(1, 32), scale="pow2")
        return ottava.matmul(a, ottava.quantize(b).t()) + a.dequantize().sum()

    a, b = torch.randn(5, 64, device=device), torch.randn(7, 64, device=device)
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(a, b), product(a, b))


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ottava.quantize(X.double()), "not Double"),
        (lambda: ottava.quantize([1.0]), "takes a tensor"),
        (lambda: ottava.quantize(X, "e3m4"), "unknown format 'e3m4'"),
        (lambda: ottava.quantize(X, block=(0, 32)), "positive integers"),
        (lambda: ottava.quantize(X, block=32), "two integers"),
        (lambda: ottava.quantize(X, scale="delayed"), "scale must be one of"),
        (lambda: ottava.quantize(X, scale=-1.0), "must be positive"),
        (lambda: ottava.quantize(X, scale=float("nan")), "must be positive"),
        (lambda: ottava.quantize(X, scale=torch.zeros(())), "must be positive"),
        (lambda: ottava.quantize(X, block=(1, 32), scale=torch.ones(3)), r"shape \(4, 2\)"),
        (lambda: ottava.quantize(X, block=(1, 32)).view(16, 16), "would split"),
        (lambda: ottava.quantize(X, block=(32, 32)).view(2, 128), "would split"),
        (lambda: ottava.quantize(X.view(2, 2, 64), block=(1, 32)).transpose(0, 1), "no transpose"),
        (lambda: ottava.quantize(X, "hif8").as_float8(), "no dtype for hif8"),
        (lambda: ottava.quantize(X) @ ottava.quantize(X), "cannot multiply"),
        (lambda: ottava.matmul(ottava.quantize(X), None), "cannot take a NoneType"),
        (lambda: ottava.quantize(X).to(torch.float32), "use .dequantize"),
        (lambda: ottava.Float8Tensor(X.byte(), 1.0), "are tensors"),
        (lambda: ottava.Float8Tensor(X.byte(), X[0, 0], "e3m4"), "unknown format 'e3m4'"),
        (lambda: ottava.Float8Tensor(X.byte(), X[0, 0], block=(0, 1)), "positive integers"),
        (lambda: torch.func.jvp(ottava.quantize(X).__rmatmul__, (X[0, :4],), (X[0, :4],)), "no gr"),
        (lambda: ottava.matmul(X, X.t()), "results of ottava.quantize"),
        (lambda: ottava.quantize(X) @ torch.ones(64, 2, requires_grad=True), "no gradient"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_an_ordinary_tensor_may_be_on_the_left(device):
    x, q = torch.randn(3, 8, device=device), ottava.quantize(torch.randn(8, 5, device=device))
    assert_identical(x @ q, ottava.matmul(x, q))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "hif8"])
@pytest.mark.parametrize("block", [None, (1, 32), (3, 5)])
def test_the_largest_values_come_back_finite(dtype, format, block, device):
    limits = torch.finfo(dtype)
    x = torch.tensor([[limits.max, limits.min, 0]], dtype=dtype, device=device)
    assert_identical(ottava.quantize(x, format, block, "pow2").dequantize(dtype), x)
