import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import ottava
import reference
from distributed.ranks import on_ranks
from distributed.support import Traffic, assert_within, mesh_of, own
from ottava.distributed import all_gather_matmul, matmul_reduce_scatter

BLOCKS = [None, (1, -1), (1, 32), (1, 128), (32, 32)]


def values(tensor, block=None):
    return torch.from_numpy(reference.quantize(tensor.flatten(0, -2), "e4m3", block, "amax")[0])


@pytest.mark.parametrize("block", BLOCKS)
@on_ranks(3)
def test_all_gather_matmul_keeps_each_ranks_scales(device, block):
    a = torch.randn(3, 2, 16, 200, device=device)
    a[1] *= 1000
    b, bias = torch.randn(200, 7, device=device), torch.randn(7, device=device)
    local = ottava.quantize(a[dist.get_rank()], block=block)
    with Traffic() as traffic:
        product, gathered = all_gather_matmul(local, b, bias, group=mesh_of(device))

    expected = torch.cat([values(part, block) for part in a])
    assert product.shape == (6, 16, 7)
    assert gathered.shape == (6, 16, 200)
    assert traffic.bytes() == 2 * local.nbytes
    tolerance = reference.product_tolerance(torch.float32, device)
    for rows in (slice(0, 32), slice(32, 96)):
        assert_within(gathered.dequantize().flatten(0, 1)[rows], expected[rows], 1e-6)
        wanted = expected[rows] @ values(b) + bias.cpu()
        assert_within(product.flatten(0, 1)[rows], wanted, tolerance)


@pytest.mark.parametrize("block", BLOCKS)
@on_ranks(4)
def test_matmul_reduce_scatter_adds_the_bias_once(device, block):
    a = [torch.randn(8, 16, 40 + rank, device=device) for rank in range(4)]
    b = [torch.randn(40 + rank, 7, device=device) for rank in range(4)]
    bias, rank = 10 * torch.randn(7, device=device), dist.get_rank()
    result = matmul_reduce_scatter(ottava.quantize(a[rank], block=block), b[rank], bias)

    total = sum(values(x, block) @ values(y) for x, y in zip(a, b, strict=True)) + bias.cpu()
    assert result.shape == (2, 16, 7)
    assert_within(result, own(total), reference.product_tolerance(torch.float32, device))


@on_ranks(2)
def test_products_of_no_rows(device):
    a, b = torch.zeros(0, 8, device=device), torch.ones(8, 4, device=device)
    product, gathered = all_gather_matmul(a, b, dtype=torch.bfloat16)
    assert (product.shape, product.dtype, gathered.shape) == ((0, 4), torch.bfloat16, (0, 8))
    assert matmul_reduce_scatter(a, b).shape == (0, 4)


@on_ranks(2)
def test_bad_arguments_are_refused_before_anything_is_sent(device):
    a, b = torch.ones(6, 8, device=device), torch.ones(8, 4, device=device)
    with Traffic() as traffic:
        for product in (all_gather_matmul, matmul_reduce_scatter):
            with pytest.raises(ValueError, match="cannot multiply"):
                product(a, b.t())
            with pytest.raises(ValueError, match="no gradient"):
                product(a.clone().requires_grad_(), b)
            with pytest.raises(ValueError, match="blocks of 32 rows"):
                product(ottava.quantize(a, block=(32, 32)), b)
            with pytest.raises((ValueError, RuntimeError), match="bias must have 4"):
                product(a, b, a[0])
            with pytest.raises(TypeError, match="process group"):
                product(a, b, group="world")
        with pytest.raises(ValueError, match="evenly"):
            matmul_reduce_scatter(a[:5], b)
    assert not traffic.calls


@on_ranks(2)
def test_a_tangent_is_refused_rather_than_dropped(device):
    a, b, bias = (torch.ones(shape, device=device) for shape in ((6, 8), (8, 4), (4,)))
    for product in (all_gather_matmul, matmul_reduce_scatter):
        for place in range(3):
            arguments = [a, b, bias]
            with forward_ad.dual_level():
                arguments[place] = forward_ad.make_dual(arguments[place], arguments[place])
                with pytest.raises(ValueError, match="no gradient"):
                    product(*arguments)
