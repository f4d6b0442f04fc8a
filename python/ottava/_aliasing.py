"""`tensor.data = other` must not leave an ordinary tensor pointing at memory that is not there."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_aten = torch.library.Library("aten", "IMPL")


@cache
def guard_data_assignment() -> None:
    """For the constructor of a subclass with `lacks_memory`: until then, torch stays as it is."""
    # Only tensor subclasses have this key, and it comes before the one that would say yes.
    _aten.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


def _can_take_data(tensor: Tensor, data: Tensor) -> Any:
    if getattr(type(data), "lacks_memory", False) and type(tensor) is not type(data):
        raise RuntimeError(
            f"incompatible tensor type: a {type(data).__name__} has no memory for another tensor "
            "to share; assign its values to .data, as `x + 0` gives them, or use copy_()"
        )
    with torch._C.DisableTorchFunction():  # other subclasses see no call that they would not have
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)
