"""What autograd is doing, and so when an operator may run bare without losing a derivative."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_autograd() -> bool:
    """Whether a layer must run as its autograd Function, which also refuses tangents.

    `no_grad` does not stop forward-mode derivatives, and a bare operator would give them as zero.
    """
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return False
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("torch.func cannot transform an FP8 layer; exclude it")
    return True


def wants_derivative(tensor: Tensor) -> bool:
    """Whether results computed from this tensor are expected to carry a derivative."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace, as inside it torch.compile also answers yes."""
    return torch.compiler.is_exporting()
