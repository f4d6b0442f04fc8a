"""Private members of nn.Module."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as everywhere


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. Unlike an attribute, it runs no parametrisation."""
    return module._parameters


def forward_hooks(module: nn.Module) -> Iterable[Callable[..., object]]:
    return module._forward_hooks.values()


def has_other_hooks(module: nn.Module) -> bool:
    """Whether a call runs any of the module's hooks that is no forward hook."""
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether a hook expects to see the call of every module."""
    return bool(
        everywhere._global_forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_pre_hooks
        or everywhere._global_backward_hooks
    )


def has_hook(module: nn.Module, hook: object) -> bool:
    """Whether this runs before the module's forward or its loading, or after its saving."""
    tables = module._forward_pre_hooks, module._load_state_dict_pre_hooks, module._state_dict_hooks
    return any(getattr(each, "hook", each) is hook for table in tables for each in table.values())


def apply_by_class(
    module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool
) -> object:
    """Converts a module as `to` does, bypassing any `_apply` that was set on the instance."""
    return type(module)._apply(module, function, recurse)


def saved_metadata(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A module's entry in a state dict's metadata, which comes back to it on loading."""
    return getattr(state, "_metadata", {}).get(prefix[:-1], {})  # type: ignore[no-any-return]
