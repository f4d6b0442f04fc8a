"""Refusals of arguments of the wrong type."""

from torch import Tensor, fx, nn


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, not {type(model).__name__}")


def require_tensor(input: object) -> None:
    if isinstance(input, Tensor):
        return
    if isinstance(input, fx.Proxy):
        raise TypeError(
            "torch.fx.symbolic_trace cannot enter an FP8 layer: trace the model before "
            "ottava.convert, or use torch.export"
        )
    raise TypeError(f"a linear layer takes a tensor, not {type(input).__name__}")
