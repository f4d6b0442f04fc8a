"""What stands in `.grad` once `step_in_backward` has used a gradient and freed it."""

import torch
from torch import Tensor

from ottava._torch.compiler import never_compiled
from ottava._torch.dispatch import UNSCALE, Arguments, Keywords, OpOverload, aten
from ottava._torch.subclass import Geometry, WrapperTensor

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


class SpentGradient(WrapperTensor):
    """Keeps a freed gradient's norm, and refuses any other use.

    With None in its place, clipping would silently do nothing, and report a norm of zero.
    """

    squared_norm: Tensor

    @staticmethod
    def __new__(cls: type["SpentGradient"], like: Tensor, squared_norm: Tensor) -> "SpentGradient":
        with torch.inference_mode(False):
            self = cls.blank(Geometry(like.shape, (0,) * like.dim()), like.dtype, like.device)
        self.squared_norm = squared_norm
        return self

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Tensor:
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
        if func is UNSCALE:
            raise RuntimeError(CANNOT_UNSCALE)
        raise RuntimeError(
            f"step_in_backward has applied and freed this gradient, so {func} cannot work on it: "
            "only its norm is left"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpentGradient(norm={self.squared_norm.sqrt().item():.4g})"
