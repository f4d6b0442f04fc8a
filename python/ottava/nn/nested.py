"""Nested tensors, whose rows a layer takes as one matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava._torch.tensors import jagged_axis, with_same_rows


def map_rows(layer: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Applies a layer to the last axis of a nested tensor, in one call."""
    if input.layout == torch.jagged:
        jagged: Any = input
        if jagged.lengths() is not None or jagged_axis(jagged) == input.ndim - 1:
            raise ValueError("a jagged input must have no holes, and a last axis of one size")
        return with_same_rows(jagged, layer(jagged.values()))
    parts = input.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    outputs = layer(torch.cat(rows)).split([len(matrix) for matrix in rows])
    return torch.nested.as_nested_tensor(
        [y.view(*x.shape[:-1], y.shape[1]) for x, y in zip(parts, outputs, strict=True)]
    )
