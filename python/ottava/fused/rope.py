"""RoPE in one kernel each way."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from ottava._ops import ops
from ottava._torch.autograd import apply, needs_autograd
from ottava.fused.conditions import is_local
from ottava.nn.autograd import refuse_double_backward


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the two halves of each head, as Llama does, for arguments that `fits` takes."""
    arguments = heads, cos, sin
    rotated: Tensor = apply(_RopeFunction, *arguments) if needs_autograd() else _rotate(*arguments)
    return rotated


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    """`heads` is [batch, heads, positions, size], and usually a view of each token's heads."""
    by_token = heads.transpose(1, 2)
    rotated = ops.rope(by_token.flatten(2), cos, sin, backward)
    return rotated.view(by_token.shape).transpose(1, 2)


class _RopeFunction(Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin).detach()  # as a view, it could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        cos, sin = ctx.saved_tensors
        return _rotate(gradient, cos, sin, backward=True), None, None


def fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the kernel takes these, and gives what the plain formula would."""
    return (
        all(is_local(each) and each.dtype == q.dtype for each in (q, k, cos, sin))
        and not (cos.requires_grad or sin.requires_grad)
        and q.ndim == k.ndim == 4
        and cos.shape == sin.shape
        and all(cos.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:])) for x in (q, k))
    )
