"""Private members of torch's optimizers."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types


def state_dict_hooks(
    optimizer: Optimizer,
    when: Literal["pre", "post"],
    call: Literal["state_dict", "load_state_dict"],
) -> Iterable[Callable[..., Any]]:
    """The registered hooks, which an optimizer must run itself if it overrides `call`."""
    return getattr(optimizer, f"_optimizer_{call}_{when}_hooks").values()  # type: ignore[no-any-return]


@cache
def allow_foreach(kind: Any) -> None:
    """Lets torch's optimizers choose their fast implementations for this tensor subclass."""
    _foreach_supported_types.append(kind)


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a ZeroRedundancyOptimizer, or else `optimizer` itself."""
    # Importing that class takes long, and nobody can have an instance before it is imported.
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    is_zero = zero is not None and isinstance(optimizer, zero)
    return getattr(optimizer, "optim", optimizer) if is_zero else optimizer
