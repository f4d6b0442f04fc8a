"""What stands in `.grad` once `step_in_backward` has used a gradient and freed it."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ottava._aliasing import guard_data_assignment

aten = torch.ops.aten

CANNOT_ACCUMULATE = (
    "step_in_backward cannot accumulate gradients, and a parameter got a second one before "
    "step(). Call step() after each backward pass; with shared weights, use activation "
    "checkpointing with use_reentrant=False"
)
CANNOT_UNSCALE = (
    "step_in_backward cannot work with a GradScaler, which must see all gradients before any "
    "is applied: train in bf16 without a scaler, or set step_in_backward=False"
)
_CANNOT_CLIP = (
    "step_in_backward cannot clip or rescale gradients: the backward pass has already applied them"
)


class SpentGradient(Tensor):
    """It keeps the gradient's norm, and refuses any other use.

    With None in its place, clipping would silently do nothing, and report a norm of zero.
    """

    squared_norm: Tensor
    lacks_memory = True

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["SpentGradient"], like: Tensor, squared_norm: Tensor) -> "SpentGradient":
        guard_data_assignment()
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, like.shape, (0,) * like.dim(), dtype=like.dtype, device=like.device
            )
        self.squared_norm = squared_norm
        torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        if isinstance(first, SpentGradient):
            if func is aten.detach.default:
                return cls(first, first.squared_norm)
            if func is aten.linalg_vector_norm.default and args[1:] in ((), (2,)):
                return first.squared_norm.sqrt().to((kwargs or {}).get("dtype") or first.dtype)
            # Trainers measure the norm by clipping to infinity. That multiplies by one, or by NaN
            # when the step is skipped.
            if func is aten.mul_.Tensor:
                if (torch.as_tensor(args[1]).nan_to_num(1.0) == 1).all():
                    return first
                raise RuntimeError(_CANNOT_CLIP)
            if func is aten.add_.Tensor:
                raise RuntimeError(CANNOT_ACCUMULATE)
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            raise RuntimeError(CANNOT_UNSCALE)
        raise RuntimeError(
            f"step_in_backward has applied and freed this gradient, so {func} cannot work on it: "
            "only its norm is left"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpentGradient(norm={self.squared_norm.sqrt().item():.4g})"
